package fetch

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/localizer/unpack"
)

// directoryTarget is a file:// target. It works from an open directory, so no link can redirect it.
type directoryTarget struct {
	dir *os.File
}

func (s *session) openDirectoryTarget() (target, error) {
	root, rest, err := s.policy.splitAtRoot(s.source.Path)
	if err != nil {
		return nil, err
	}
	handle, err := os.OpenFile(root, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, pathError(err)
	}
	defer func() { handle.Close() }()
	for name := range strings.SplitSeq(rest, "/") {
		next := pathOf(handle) + "/" + name
		if err := os.Mkdir(next, 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, pathError(err)
		}
		inner, err := os.OpenFile(next, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
		if errors.Is(err, syscall.ENOTDIR) {
			return nil, badSource("%q is a link or a file, and outputs are published only into real directories", name)
		} else if err != nil {
			return nil, pathError(err)
		}
		handle.Close()
		handle = inner
	}
	dir, err := os.Open(pathOf(handle))
	return directoryTarget{dir}, pathError(err)
}

func (t directoryTarget) path(name string) string { return path.Join(pathOf(t.dir), name) }

func (t directoryTarget) visit(_ context.Context, each func(name string) error) error {
	names, err := t.dir.Readdirnames(0)
	for _, name := range names {
		if err := each(name); err != nil {
			return err
		}
	}
	return pathError(err)
}

func (t directoryTarget) remove(_ context.Context, names map[string]bool) error {
	for name := range names {
		if err := os.RemoveAll(t.path(name)); err != nil {
			return pathError(err)
		}
	}
	return pathError(t.dir.Sync())
}

func (t directoryTarget) write(ctx context.Context, name string, archive io.Reader) error {
	if name == "" {
		_, err := unpack.Tar(ctx, archive, pathOf(t.dir), unpack.Options{Access: unpack.Plain})
		return pathError(err)
	}
	if err := os.Mkdir(t.path(name), 0o777); err != nil {
		return pathError(err)
	}
	dir, err := os.OpenFile(t.path(name), unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return pathError(err)
	}
	defer dir.Close()
	_, err = unpack.Tar(ctx, archive, pathOf(dir), unpack.Options{Access: unpack.Plain})
	return pathError(err)
}

func (t directoryTarget) commit(context.Context) error {
	if err := unix.Syncfs(int(t.dir.Fd())); err != nil {
		return pathError(err)
	}
	marker, err := os.OpenFile(t.path(successMarker), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return pathError(err)
	}
	return pathError(errors.Join(marker.Sync(), marker.Close(), t.dir.Sync()))
}

func (t directoryTarget) close() { t.dir.Close() }
