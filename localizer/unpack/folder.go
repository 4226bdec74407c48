package unpack

import (
	"errors"
	"io"
	"io/fs"
	"time"
)

// folder is an open directory, through which every access to the disk goes. A name is one part of
// a path, and is never followed if it is a link.
type folder interface {
	open(name string) (folder, error)
	lstat(name string) (status, error)
	readlink(name string) (string, error)
	// read opens a regular file, or with ".", the folder's own listing.
	read(name string) (input, error)

	// These four fail with fs.ErrExist if the name is taken.
	mkdir(name string, mode fs.FileMode) error
	create(name string, mode fs.FileMode) (output, error)
	symlink(name, target string, modified time.Time) error
	link(name string, from folder, fromName string) error
	// remove takes anything but a directory with contents, for which it fails with fs.ErrExist.
	remove(name string) error

	attributes
	io.Closer
}

type attributes interface {
	chmod(mode fs.FileMode) error
	setModified(t time.Time) error
}

type output interface {
	io.WriterAt
	Truncate(size int64) error
	attributes
	io.Closer
}

type input interface {
	io.ReadCloser
	io.ReaderAt
	Readdirnames(n int) ([]string, error)
}

// kind is the type of an entry. The values are part of checksums on disk.
type kind byte

const (
	kindFile       kind = 'f'
	kindExecutable kind = 'x'
	kindDirectory  kind = 'd'
	kindSymlink    kind = 'l'
	kindHardLink   kind = 'h' // only in an archive
	kindSpecial    kind = '?'
)

func kindOfFile(executable bool) kind {
	if executable {
		return kindExecutable
	}
	return kindFile
}

func (k kind) regular() bool { return k == kindFile || k == kindExecutable }

type status struct {
	kind        kind
	permissions fs.FileMode
	size        int64
	modified    time.Time
	// inode is zero where the system does not tell, and links is then 1.
	inode, links uint64
}

// place is a name in an open folder, and its path from the top.
type place struct {
	folder     folder
	name, path string
}

func join(dir, name string) string {
	if dir == "." {
		return name
	}
	return dir + "/" + name
}

// eachName lists a folder a part at a time, and stops at the first error.
func eachName(dir folder, visit func(name string) error) error {
	listing, err := dir.read(".")
	if err != nil {
		return err
	}
	defer listing.Close()
	for {
		names, err := listing.Readdirnames(256)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for _, name := range names {
			if err := visit(name); err != nil {
				return err
			}
		}
	}
}
