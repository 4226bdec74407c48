package worker

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// confine is all that a worker does as root.
func confine(o Options) error {
	if err := bindStaging(o.Staging); err != nil {
		return fmt.Errorf("mount the staging directories: %w", err)
	}
	syscall.Umask(0o022)
	err := errors.Join(forbidNewPrivileges(), syscall.Setgroups(nil), syscall.Setgid(int(o.GID)), syscall.Setuid(int(o.UID)))
	if err == nil {
		// Keeps tokens and credentials from other processes of the same user.
		err = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
	}
	if err != nil {
		return fmt.Errorf("drop privileges: %w", err)
	}
	return nil
}

// bindStaging gives the staging directories, whose parents only root can walk, a path that git can use.
func bindStaging(dirs []string) error {
	// As a slave, the namespace sees what the host mounts later, and changes nothing there.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", mountRoot, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=711,size=4k"); err != nil {
		return err
	}
	for i, dir := range dirs {
		if err := os.Mkdir(mountPoint(i), 0o700); err != nil {
			return err
		}
		// One broken disk must not stop the work on others: a fetch into it fails by itself.
		if info, err := os.Stat(dir); err == nil && os.Chmod(dir, info.Mode()|0o011) == nil {
			_ = unix.Mount(dir, mountPoint(i), "", unix.MS_BIND, "")
		}
	}
	return nil
}

// forbidNewPrivileges sets no_new_privs, which belongs to a thread, on all threads. Synchronizing a
// seccomp filter that allows everything is the one way to do that with or without cgo.
func forbidNewPrivileges() error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW}}
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	switch {
	case errno != 0:
		return errno
	case thread != 0:
		return fmt.Errorf("thread %d cannot take the seccomp filter", thread)
	}
	return nil
}
