package tree

import (
	"io/fs"
	"os"
)

const openFlags = os.O_RDONLY

type inode struct{}

// sharedInode finds no hard links: Windows does not report them with a file's status.
func sharedInode(fs.FileInfo) (inode, bool) { return inode{}, false }
