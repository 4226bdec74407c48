package unpack

import (
	"errors"
	"io/fs"
	"path/filepath"
)

// top is the directory that an archive is unpacked into.
type top struct {
	folder
	// parent is nil if the directory was there before.
	parent      folder
	name        string
	hadContents bool
}

func (u *run) openTop(dst string) (*top, error) {
	if err := u.room.take(entryCost + blockSize); err != nil {
		return nil, err
	}
	u.tally.add(kindDirectory, ".", 0, 0)
	dst = filepath.Clean(dst)
	if u.Access == Plain {
		if t, err := u.openExistingTop(dst); !errors.Is(err, fs.ErrNotExist) {
			return t, writeError(".", err)
		}
	}
	parent, err := u.openFolder(filepath.Dir(dst))
	if err != nil {
		return nil, writeError(".", err)
	}
	t, mode := &top{parent: parent, name: filepath.Base(dst)}, u.Access.openMode()
	if err := parent.mkdir(t.name, mode); err != nil {
		parent.Close()
		return nil, writeError(".", err)
	}
	// The new directory shows what the umask takes, which saves a chmod a file if it is nothing.
	made, err := parent.lstat(t.name)
	if err == nil {
		t.folder, err = parent.open(t.name)
	}
	if err != nil {
		t.discard()
		parent.Close()
		return nil, writeError(".", err)
	}
	u.masked = u.Access != Plain && made.permissions != mode
	return t, nil
}

func (u *run) openExistingTop(dst string) (*top, error) {
	f, err := u.openFolder(dst)
	if err != nil {
		return nil, err
	}
	t := &top{folder: f}
	err = eachName(f, func(string) error { return fs.ErrExist })
	if t.hadContents = errors.Is(err, fs.ErrExist); err != nil && !t.hadContents {
		f.Close()
		return nil, err
	}
	return t, nil
}

// discard removes the directory, as far as the disk allows, if this run made it.
func (t *top) discard() {
	if t.parent != nil {
		removeAll(t.parent, t.name)
	}
}

func (t *top) Close() error {
	if t.parent != nil {
		t.parent.Close()
	}
	return t.folder.Close()
}

// removeAll differs from os.RemoveAll in that it also empties read-only directories.
func removeAll(parent folder, name string) {
	if parent.remove(name) == nil {
		return
	}
	if dir, err := parent.open(name); err == nil {
		_ = dir.chmod(0o700)
		_ = eachName(dir, func(name string) error {
			removeAll(dir, name)
			return nil
		})
		dir.Close()
	}
	_ = parent.remove(name)
}
