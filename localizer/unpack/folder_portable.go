package unpack

import (
	"io/fs"
	"os"
	"time"
)

// portableFolder is the folder of systems other than Linux. It is built everywhere, so that the
// tests cover it. It leaves the times of symbolic links as they come, and does not tell which
// files are hard links.
type portableFolder struct {
	*os.Root
	// A hard link needs a root that holds both of its ends: top, and the path from there.
	top  *os.Root
	path string
}

type portableFile struct {
	*os.File
	dir  *os.Root
	name string
}

func openPortable(path string) (folder, error) {
	root, err := os.OpenRoot(path)
	return portableFolder{root, root, "."}, err
}

func (d portableFolder) open(name string) (folder, error) {
	root, err := d.OpenRoot(name)
	return portableFolder{root, d.top, join(d.path, name)}, err
}

func (d portableFolder) lstat(name string) (status, error) {
	info, err := d.Lstat(name)
	if err != nil {
		return status{}, err
	}
	mode := info.Mode()
	s := status{kind: kindSpecial, permissions: mode.Perm(), size: info.Size(), modified: info.ModTime(), links: 1}
	switch mode.Type() {
	case 0:
		s.kind = kindOfFile(mode&0o111 != 0)
	case fs.ModeDir:
		s.kind = kindDirectory
	case fs.ModeSymlink:
		s.kind = kindSymlink
	}
	return s, nil
}

func (d portableFolder) create(name string, mode fs.FileMode) (output, error) {
	f, err := d.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	return portableFile{f, d.Root, name}, err
}

func (d portableFolder) link(name string, from folder, fromName string) error {
	return d.top.Link(join(from.(portableFolder).path, fromName), join(d.path, name))
}

func (d portableFolder) symlink(name, target string, _ time.Time) error {
	return d.Symlink(target, name)
}

func (d portableFolder) readlink(name string) (string, error)      { return d.Readlink(name) }
func (d portableFolder) read(name string) (input, error)           { return d.Open(name) }
func (d portableFolder) mkdir(name string, mode fs.FileMode) error { return d.Mkdir(name, mode) }
func (d portableFolder) remove(name string) error                  { return d.Remove(name) }
func (d portableFolder) chmod(mode fs.FileMode) error              { return d.Chmod(".", mode) }
func (d portableFolder) setModified(t time.Time) error             { return d.Chtimes(".", time.Time{}, t) }

func (f portableFile) chmod(mode fs.FileMode) error  { return f.Chmod(mode) }
func (f portableFile) setModified(t time.Time) error { return f.dir.Chtimes(f.name, time.Time{}, t) }
