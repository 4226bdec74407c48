package containerd

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

type owner struct{ uid, gid int }

var superuser owner

// tree builds a directory that no task has run in yet, with modes that the umask does not change.
// After an error it does nothing, and err holds the error.
type tree struct {
	dir string
	err error
}

func (t *tree) path(name string) string { return filepath.Join(t.dir, name) }

func (t *tree) do(step func() error) {
	if t.err == nil {
		t.err = step()
	}
}

// mkdir makes a directory and its parents, and leaves those that exist as they are.
func (t *tree) mkdir(name string, mode fs.FileMode, o owner) {
	t.do(func() error {
		path := t.dir
		for part := range strings.SplitSeq(strings.Trim(name, "/"), "/") {
			path = filepath.Join(path, part)
			if info, err := os.Lstat(path); err == nil && info.IsDir() {
				continue
			}
			// This fails on a link, so nothing is made through one.
			if err := os.Mkdir(path, mode); err != nil {
				return err
			}
			if err := errors.Join(os.Chown(path, o.uid, o.gid), os.Chmod(path, mode)); err != nil {
				return err
			}
		}
		return nil
	})
}

func (t *tree) create(name string, mode fs.FileMode, o owner, fill func(*os.File) error) {
	t.do(func() error {
		file, err := os.OpenFile(t.path(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
		if err != nil {
			return err
		}
		return errors.Join(fill(file), file.Chown(o.uid, o.gid), file.Chmod(mode), file.Close())
	})
}

func (t *tree) file(name string, content []byte, mode fs.FileMode, o owner) {
	t.create(name, mode, o, func(file *os.File) error {
		_, err := file.Write(content)
		return err
	})
}

func (t *tree) copy(name, source string, mode fs.FileMode, o owner) {
	t.create(name, mode, o, func(file *os.File) error {
		from, err := os.Open(source)
		if err != nil {
			return err
		}
		defer from.Close()
		_, err = io.Copy(file, from)
		return err
	})
}

func (t *tree) link(existing, name string) {
	t.do(func() error { return os.Link(t.path(existing), t.path(name)) })
}

func (t *tree) symlink(target, name string) {
	t.do(func() error { return os.Symlink(target, t.path(name)) })
}
