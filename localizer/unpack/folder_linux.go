package unpack

import (
	"errors"
	"io/fs"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// linuxFolder and linuxFile are bare descriptors, so that a file costs four system calls: open,
// write, set the time, close. An os.File would add five, to find that it cannot be polled.
type (
	linuxFolder int
	linuxFile   int
)

func openNative(path string) (folder, error) {
	fd, err := openAt(unix.AT_FDCWD, path, unix.O_PATH|unix.O_DIRECTORY, 0)
	return linuxFolder(fd), err
}

// uninterrupted repeats a call that a signal cut short, as happens on network file systems.
func uninterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func openAt(dir int, name string, flags int, mode fs.FileMode) (fd int, err error) {
	err = uninterrupted(func() error {
		fd, err = unix.Openat(dir, name, flags|unix.O_CLOEXEC, uint32(mode))
		return err
	})
	return fd, err
}

func (d linuxFolder) open(name string) (folder, error) {
	fd, err := openAt(int(d), name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	return linuxFolder(fd), err
}

func (d linuxFolder) lstat(name string) (status, error) {
	var stat unix.Stat_t
	err := uninterrupted(func() error { return unix.Fstatat(int(d), name, &stat, unix.AT_SYMLINK_NOFOLLOW) })
	s := status{
		kind: kindSpecial, permissions: fs.FileMode(stat.Mode).Perm(), size: stat.Size,
		modified: time.Unix(stat.Mtim.Unix()), inode: stat.Ino,
		links: uint64(stat.Nlink), //nolint:unconvert // narrower on arm64
	}
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		s.kind = kindOfFile(stat.Mode&0o111 != 0)
	case unix.S_IFDIR:
		s.kind = kindDirectory
	case unix.S_IFLNK:
		s.kind = kindSymlink
	}
	return s, err
}

func (d linuxFolder) readlink(name string) (target string, err error) {
	var buffer [unix.PathMax]byte
	err = uninterrupted(func() error {
		n, err := unix.Readlinkat(int(d), name, buffer[:])
		target = string(buffer[:max(n, 0)])
		return err
	})
	return target, err
}

func (d linuxFolder) read(name string) (input, error) {
	fd, err := openAt(int(d), name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (d linuxFolder) mkdir(name string, mode fs.FileMode) error {
	return uninterrupted(func() error { return unix.Mkdirat(int(d), name, uint32(mode)) })
}

func (d linuxFolder) create(name string, mode fs.FileMode) (output, error) {
	fd, err := openAt(int(d), name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_NOFOLLOW, mode)
	return linuxFile(fd), err
}

func (d linuxFolder) symlink(name, target string, modified time.Time) error {
	if err := uninterrupted(func() error { return unix.Symlinkat(target, int(d), name) }); err != nil {
		return err
	}
	return d.setModifiedAt(name, modified)
}

func (d linuxFolder) link(name string, from folder, fromName string) error {
	return uninterrupted(func() error { return unix.Linkat(int(from.(linuxFolder)), fromName, int(d), name, 0) })
}

func (d linuxFolder) remove(name string) error {
	return uninterrupted(func() error {
		if err := unix.Unlinkat(int(d), name, 0); !errors.Is(err, unix.EISDIR) {
			return err
		}
		return unix.Unlinkat(int(d), name, unix.AT_REMOVEDIR)
	})
}

func (d linuxFolder) chmod(mode fs.FileMode) error {
	return uninterrupted(func() error { return unix.Fchmodat(int(d), ".", uint32(mode), 0) })
}

func (d linuxFolder) setModified(t time.Time) error { return d.setModifiedAt(".", t) }

func (d linuxFolder) setModifiedAt(name string, t time.Time) error {
	times := onlyModified(t)
	return uninterrupted(func() error { return unix.UtimesNanoAt(int(d), name, times[:], unix.AT_SYMLINK_NOFOLLOW) })
}

func (d linuxFolder) Close() error { return unix.Close(int(d)) }

// onlyModified leaves the access time alone, and the other too if it is out of the system's range.
func onlyModified(t time.Time) [2]unix.Timespec {
	times := [2]unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Nsec: unix.UTIME_OMIT}}
	if modified, err := unix.TimeToTimespec(t); err == nil {
		times[1] = modified
	}
	return times
}

func (f linuxFile) WriteAt(data []byte, offset int64) (written int, err error) {
	for written < len(data) && err == nil {
		err = uninterrupted(func() error {
			n, err := unix.Pwrite(int(f), data[written:], offset+int64(written))
			written += max(n, 0)
			return err
		})
	}
	return written, err
}

func (f linuxFile) Truncate(size int64) error {
	return uninterrupted(func() error { return unix.Ftruncate(int(f), size) })
}

func (f linuxFile) chmod(mode fs.FileMode) error {
	return uninterrupted(func() error { return unix.Fchmod(int(f), uint32(mode)) })
}

// setModified is futimens, which package unix offers only by way of /proc.
func (f linuxFile) setModified(t time.Time) error {
	times := onlyModified(t)
	return uninterrupted(func() error {
		if _, _, errno := unix.Syscall6(unix.SYS_UTIMENSAT, uintptr(f), 0, uintptr(unsafe.Pointer(&times)), 0, 0, 0); errno != 0 {
			return errno
		}
		return nil
	})
}

func (f linuxFile) Close() error { return unix.Close(int(f)) }

// widenPipe lets both ends of a pipe work in long turns. If it is refused, the pipe is only slower.
func widenPipe(pipe *os.File) {
	const size = 1 << 20 // the most that an unprivileged process gets by default
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, size) })
	}
}
