//go:build unix

package tree

import (
	"io/fs"
	"syscall"
)

// openFlags cannot block, even if a file is swapped for a named pipe just before it is opened.
const openFlags = syscall.O_RDONLY | syscall.O_NONBLOCK | syscall.O_NOCTTY

type inode struct{ device, number uint64 }

// sharedInode identifies a file, and says whether it has other names.
func sharedInode(info fs.FileInfo) (inode, bool) {
	stat := info.Sys().(*syscall.Stat_t)
	return inode{uint64(stat.Dev), stat.Ino}, stat.Nlink > 1 //nolint:unconvert // Dev is narrower on macOS
}
