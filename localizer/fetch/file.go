package fetch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/tree"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func (f *fetch) getFile(ctx context.Context) error {
	handle, err := f.locate()
	if err != nil {
		return err
	}
	defer handle.Close()
	info, err := handle.Stat()
	switch {
	case err != nil:
		return pathError(err)
	case info.IsDir():
		return f.copyDirectory(ctx, handle)
	case !info.Mode().IsRegular():
		return badSource("it is neither a file nor a directory")
	}
	if err := f.checkPublic(f.source.Path, info, worldReadable); err != nil {
		return err
	}
	file, err := os.Open(pathOf(handle))
	if err != nil {
		return pathError(err)
	}
	defer file.Close()
	// Opening makes NFS look at the file afresh.
	if info, err = file.Stat(); err != nil {
		return pathError(err)
	}
	version := stamp(info)
	if f.foundVersion(trusted(version, changeTime(info))) {
		return nil
	}
	err = f.land(ctx, metered{fileReader{io.LimitReader(file, info.Size()), file}, f.meter}, info.Size())
	if after, statErr := file.Stat(); statErr == nil && stamp(after) != version {
		return errChangedMeanwhile
	}
	return err
}

// locate returns a handle, which opens nothing yet, to what the path leads to. All checks are made
// on the handle, so a link that is changed meanwhile gains nothing.
func (f *fetch) locate() (*os.File, error) {
	handle, err := os.OpenFile(f.source.Path, unix.O_PATH, 0)
	if err != nil {
		// What exists outside the roots is not the user's to learn.
		if _, _, rootErr := f.policy.splitAtRoot(f.source.Path); rootErr != nil {
			return nil, rootErr
		}
		return nil, pathError(err)
	}
	resolved, err := os.Readlink(pathOf(handle))
	if err == nil {
		_, _, err = f.policy.splitAtRoot(resolved)
	}
	if err == nil {
		err = f.checkPublicParents(f.source.Path, resolved)
	}
	if err != nil {
		handle.Close()
		return nil, err
	}
	return handle, nil
}

// pathOf returns a path that leads to an open file, whatever has become of its name.
func pathOf(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }

// splitAtRoot returns the allowed root under which a clean path lies, and the rest of the path.
func (p Policy) splitAtRoot(name string) (root, rest string, err error) {
	for _, root := range p.FileRoots {
		resolved, err := filepath.EvalSymlinks(root)
		if err != nil {
			resolved = root
		}
		for _, spelling := range []string{root, resolved} {
			if rest, err := filepath.Rel(spelling, name); err == nil && filepath.IsLocal(rest) {
				return resolved, rest, nil
			}
		}
	}
	if len(p.FileRoots) == 0 {
		return "", "", badSource("this node allows no file:// paths: its operator can allow a directory with --file-root")
	}
	return "", "", badSource("with its links resolved, it is not under an allowed root (%s): the operator can add one with --file-root", strings.Join(p.FileRoots, ", "))
}

const (
	worldReadable   fs.FileMode = 0o004
	worldSearchable fs.FileMode = 0o001
)

func (f *fetch) checkPublic(name string, info fs.FileInfo, need fs.FileMode) error {
	if f.Resource.GetVisibility() == v1.Resource_PUBLIC && info.Mode()&need != need {
		return badSource("a public resource must be world-readable along its whole path, and %s is not: make it private", name)
	}
	return nil
}

func (f *fetch) checkPublicParents(names ...string) error {
	for _, name := range names {
		for name != "/" && f.Resource.GetVisibility() == v1.Resource_PUBLIC {
			name = filepath.Dir(name)
			info, err := os.Stat(name)
			if err != nil {
				return pathError(err)
			}
			if err := f.checkPublic(name, info, worldSearchable); err != nil {
				return err
			}
		}
	}
	return nil
}

func (f *fetch) copyDirectory(ctx context.Context, handle *os.File) error {
	if err := f.refuseSha256(); err != nil {
		return err
	}
	root, err := os.OpenRoot(pathOf(handle))
	if err != nil {
		return pathError(err)
	}
	defer root.Close()
	before, err := f.survey(root)
	if err != nil || f.foundVersion(trusted(before.version, before.changed)) {
		return err
	}
	f.meter.start(before.bytes)
	var packed tree.Summary
	err = f.landTar(ctx, f.options, func(_ context.Context, w io.Writer) (err error) {
		packed, err = pack(meteredWriter{w, f.meter}, root, ".")
		return pathError(err)
	})
	if after, surveyErr := f.survey(root); surveyErr != nil {
		return surveyErr
	} else if after.version != before.version {
		return errChangedMeanwhile
	} else if err != nil {
		return err
	}
	f.result.SourceBytes = packed.Bytes
	return f.foundDigest("tree:" + packed.Digest)
}

// survey is what the metadata of a whole tree say.
type survey struct {
	version string
	changed time.Time
	bytes   int64
}

func (f *fetch) survey(root *os.Root) (survey, error) {
	var s survey
	sum, entries := sha256.New(), 0
	err := walk(root, ".", func(name string, info fs.FileInfo) error {
		if entries++; entries > tree.MaxEntries {
			return badSource("it has more than the limit of %d entries", tree.MaxEntries)
		}
		fmt.Fprintf(sum, "%q %s\n", name, stamp(info))
		if changed := changeTime(info); changed.After(s.changed) {
			s.changed = changed
		}
		if info.IsDir() {
			return f.checkPublic(filepath.Join(f.source.Path, name), info, worldReadable|worldSearchable)
		}
		s.bytes += info.Size()
		return f.checkPublic(filepath.Join(f.source.Path, name), info, worldReadable)
	})
	s.version = fmt.Sprintf("directory of %d entries, %x", entries-1, sum.Sum(nil)[:16])
	if errors.Is(err, fs.ErrNotExist) {
		return s, errChangedMeanwhile
	}
	return s, pathError(err)
}

func stamp(info fs.FileInfo) string {
	return fmt.Sprintf("inode %d, changed %s, %d bytes",
		info.Sys().(*syscall.Stat_t).Ino, changeTime(info).UTC().Format(time.RFC3339Nano), info.Size())
}

func changeTime(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}

func trusted(version string, changed time.Time) string {
	if !settled(changed, time.Now()) {
		return ""
	}
	return version
}

// pathError explains a system error under a file:// path, which is never the node's fault.
// It leaves other errors as they are.
func pathError(err error) error {
	errno, system := errors.AsType[syscall.Errno](err)
	if !system {
		return err
	}
	where := ""
	if failed, ok := errors.AsType[*fs.PathError](err); ok && !filepath.IsAbs(failed.Path) {
		where = failed.Path + ": "
	}
	switch errno {
	case syscall.ENOENT, syscall.ENOTDIR:
		return gone{badSource("%s%v on this node", where, errno)}
	case syscall.EACCES, syscall.EPERM:
		return badSource("%spermission denied for uid %d, which the node uses for this", where, os.Getuid())
	case syscall.ELOOP, syscall.ENAMETOOLONG, syscall.EROFS:
		return badSource("%s%v", where, errno)
	default:
		return failure.Errorf(v1.Failure_SOURCE_UNAVAILABLE, "%v", err)
	}
}

// fileReader tells the errors of a source's disk from those of the cache's.
type fileReader struct {
	io.Reader
	io.Closer
}

func (r fileReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	return n, pathError(err)
}
