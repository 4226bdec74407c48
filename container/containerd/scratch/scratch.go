// Package scratch makes file systems of a fixed size: ext4 without a journal, in a sparse file, on a
// loop device. The kernel enforces the size, whichever processes of Bobbin are running.
//
// A file system lasts until it is unmounted or the host restarts. Its content is never needed again.
package scratch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"
)

// attaching keeps launches from racing for one free loop device: the loser would sleep.
var attaching sync.Mutex

// Mount makes the file image, and mounts it on dir with somewhat more room than limit, so that
// whoever runs out of space is known to have passed the limit.
func Mount(image, dir string, limit int64) error {
	var host unix.Statfs_t
	if err := unix.Statfs(dir, &host); err != nil {
		return &os.PathError{Op: "statfs", Path: dir, Err: err}
	}
	// Formatting takes time by the size, and no more than the host's disk can be used.
	limit = min(limit, int64(host.Blocks)*host.Bsize)
	// Inodes take 1/32, and ext4 holds back up to 1/50.
	if err := format(image, (limit+limit/16+8<<20)&^(blockSize-1)); err != nil {
		return err
	}
	attaching.Lock()
	// Direct I/O keeps the data from being cached twice.
	device, err := mount.SetupLoop(image, mount.LoopParams{Autoclear: true, Direct: true})
	attaching.Unlock()
	if err != nil {
		return fmt.Errorf("limits on disk need loop devices: %w", err)
	}
	defer device.Close()
	err = unix.Mount(device.Name(), dir, "ext4", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOATIME, "nobarrier,noinit_itable,noauto_da_alloc,errors=continue")
	return os.NewSyscallError("mount ext4", err)
}

// driverDir returns the directory in which ext4 describes the file system on dir, if one is mounted there.
func driverDir(dir string) (string, bool) {
	var inner, outer unix.Stat_t
	if unix.Stat(dir, &inner) != nil || unix.Stat(filepath.Dir(dir), &outer) != nil || inner.Dev == outer.Dev {
		return "", false
	}
	device, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(inner.Dev), unix.Minor(inner.Dev)))
	return "/sys/fs/ext4/" + filepath.Base(device), err == nil
}

// Damaged reports whether writes to the file system on dir were lost, as they are when the host's
// disk is full. The program that made them need not have seen an error.
func Damaged(dir string) bool {
	driver, mounted := driverDir(dir)
	if !mounted {
		return false
	}
	for _, counter := range []string{"warning_count", "errors_count"} {
		if count, err := os.ReadFile(driver + "/" + counter); err == nil && strings.TrimSpace(string(count)) != "0" {
			return true
		}
	}
	return false
}

// Unmount drops the file system on dir, if there is one, and its loop device.
func Unmount(dir string) error {
	if _, mounted := driverDir(dir); mounted {
		discardWrites(dir)
	}
	err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if errors.Is(err, unix.EINVAL) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return os.NewSyscallError("unmount", err)
}

// discardWrites saves an unmount from writing out what nobody will read. The kernel logs an alert
// each time, so small amounts are left to be written.
func discardWrites(dir string) {
	const (
		worthwhile = 256 << 20
		shutdown   = 0x8004587d // EXT4_IOC_SHUTDOWN
		noFlush    = 2
	)
	root, err := os.Open(dir)
	if err != nil {
		return
	}
	defer root.Close()
	var usage unix.Statfs_t
	if unix.Fstatfs(int(root.Fd()), &usage) == nil && (usage.Blocks-usage.Bfree)*blockSize > worthwhile {
		_ = unix.IoctlSetPointerInt(int(root.Fd()), shutdown, noFlush) // without it, the unmount is only slower
	}
}
