package tree

import (
	"archive/tar"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// packedFile is a file with several names, of which the first is in the stream.
type packedFile struct {
	name    string
	content []byte // its SHA-256
}

// walk is one call of Add. Its methods take an entry as its name in the open directory dir, and
// as rel, its path from the top of the walk.
type walk struct {
	*Writer
	from, as string
	digest   hash.Hash
	summary  Summary
}

var errTooMany = fmt.Errorf("more than %d files and directories: put them in a few archives first", MaxEntries)

// lstatWithoutLinks refuses the links on the way to name, which an os.Root would follow.
func lstatWithoutLinks(root *os.Root, name string) (info fs.FileInfo, err error) {
	reached := ""
	if path.IsAbs(name) {
		return nil, fmt.Errorf("cannot pack %q: use a relative path", name)
	}
	for part := range strings.SplitSeq(name, "/") {
		if info != nil && info.Mode()&fs.ModeSymlink != 0 {
			return nil, fmt.Errorf("cannot pack %q: %q is a symbolic link; use the real path", name, reached)
		}
		reached = path.Join(reached, part)
		if info, err = root.Lstat(reached); err != nil {
			return nil, cannotRead(name, err)
		}
	}
	return info, nil
}

func (t *walk) add(dir *os.Root, name, rel string, info fs.FileInfo) error {
	switch mode := info.Mode(); {
	case mode.IsRegular():
		return t.addFile(dir, name, rel, info)
	case mode.IsDir():
		return t.addDirectory(dir, name, rel, info)
	case mode&fs.ModeSymlink != 0:
		target, err := dir.Readlink(name)
		if err != nil {
			return cannotRead(t.shown(rel), err)
		}
		target = filepath.ToSlash(target)
		t.record('l', rel, []byte(target))
		return t.writeHeader(rel, info, &tar.Header{Typeflag: tar.TypeSymlink, Mode: 0o777, Linkname: target})
	default:
		return fmt.Errorf("%q is %s: remove it, since only files, directories and links can be packed",
			t.shown(rel), specialKind(mode))
	}
}

func specialKind(mode fs.FileMode) string {
	switch {
	case mode&fs.ModeSocket != 0:
		return "a socket"
	case mode&fs.ModeNamedPipe != 0:
		return "a named pipe"
	case mode&fs.ModeDevice != 0:
		return "a device"
	}
	return "a special file"
}

func (t *walk) addDirectory(parent *os.Root, name, rel string, info fs.FileInfo) error {
	t.record('d', rel, nil)
	if rel != "." || t.as != "." {
		if err := t.writeHeader(rel, info, &tar.Header{Typeflag: tar.TypeDir, Mode: 0o755}); err != nil {
			return err
		}
	}
	// The final dot makes the open fail on anything but a directory.
	dir, err := parent.OpenRoot(name + "/.")
	if err != nil {
		return cannotRead(t.shown(rel), err)
	}
	defer dir.Close()
	names, err := t.list(dir, rel, info)
	if err != nil {
		return err
	}
	for _, name := range names {
		child := path.Join(rel, name)
		info, err := dir.Lstat(name)
		if err != nil {
			return cannotRead(t.shown(child), err)
		}
		if err := t.add(dir, name, child, info); err != nil {
			return err
		}
	}
	return nil
}

// list returns the sorted names in dir, and stops reading when there are too many.
func (t *walk) list(dir *os.Root, rel string, info fs.FileInfo) ([]string, error) {
	f, err := t.open(dir, ".", rel, info)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var names []string
	for t.entries+int64(len(names)) <= MaxEntries {
		more, err := f.Readdirnames(1024)
		names = append(names, more...)
		if errors.Is(err, io.EOF) {
			slices.Sort(names)
			return names, nil
		} else if err != nil {
			return nil, cannotRead(t.shown(rel), err)
		}
	}
	return nil, errTooMany
}

// open opens what info describes, and fails if something else has taken its place.
func (t *walk) open(dir *os.Root, name, rel string, info fs.FileInfo) (*os.File, error) {
	f, err := dir.OpenFile(name, openFlags, 0)
	if err != nil {
		return nil, cannotRead(t.shown(rel), err)
	}
	if now, err := f.Stat(); err != nil || !os.SameFile(info, now) || now.Mode().Type() != info.Mode().Type() {
		f.Close()
		return nil, t.changed(rel)
	}
	return f, nil
}

func (t *walk) addFile(dir *os.Root, name, rel string, info fs.FileInfo) error {
	kind, header := byte('f'), &tar.Header{Typeflag: tar.TypeReg, Mode: 0o644, Size: info.Size()}
	if info.Mode()&0o111 != 0 {
		kind, header.Mode = 'x', 0o755
	}
	id, shared := sharedInode(info)
	if first, ok := t.linked[id]; shared && ok {
		header.Typeflag, header.Size, header.Linkname = tar.TypeLink, 0, first.name
		t.record(kind, rel, first.content)
		return t.writeHeader(rel, info, header)
	}
	f, err := t.open(dir, name, rel, info)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := t.writeHeader(rel, info, header); err != nil {
		return err
	}
	content, err := t.copyContent(f, rel, info.Size())
	if err != nil {
		return err
	}
	if shared {
		t.linked[id] = packedFile{header.Name, content}
	}
	t.summary.Bytes += info.Size()
	t.record(kind, rel, content)
	return nil
}

// copyContent writes exactly size bytes to the stream, and returns their SHA-256.
func (t *walk) copyContent(f *os.File, rel string, size int64) ([]byte, error) {
	content := sha256.New()
	for {
		n, err := f.Read(t.buffer)
		size -= int64(n)
		switch ended := errors.Is(err, io.EOF); {
		case size < 0, ended && size > 0:
			return nil, t.changed(rel)
		case ended:
			return content.Sum(nil), nil
		case err != nil:
			return nil, cannotRead(t.shown(rel), err)
		}
		content.Write(t.buffer[:n])
		if _, err := t.tar.Write(t.buffer[:n]); err != nil {
			return nil, err
		}
	}
}

func (t *walk) writeHeader(rel string, info fs.FileInfo, h *tar.Header) error {
	if t.entries++; t.entries > MaxEntries {
		return errTooMany
	}
	t.summary.Entries++
	if h.Name = path.Join(t.as, rel); len(h.Name) > MaxPath {
		return fmt.Errorf("the path %.80q... is longer than %d bytes: shorten it", t.shown(rel), MaxPath)
	}
	if h.Typeflag == tar.TypeDir {
		h.Name += "/"
	}
	// GNU's format takes names as bytes, where pax expects UTF-8.
	h.Format, h.ModTime = tar.FormatGNU, time.Unix(info.ModTime().Unix(), 0)
	return t.tar.WriteHeader(h)
}

// record adds an entry to the digest. The lengths keep different trees from giving the same bytes.
func (t *walk) record(kind byte, rel string, content []byte) {
	fmt.Fprintf(t.digest, "%c %d %d %s%s", kind, len(rel), len(content), rel, content)
}

// shown is an entry's path as the owner of the tree knows it.
func (t *walk) shown(rel string) string { return path.Join(t.from, rel) }

func (t *walk) changed(rel string) error {
	return fmt.Errorf("%q changed while it was being packed: try again when nothing writes to it", t.shown(rel))
}

// cannotRead drops the path of the operating system's error, which may be one on the host.
func cannotRead(name string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("cannot read %q: %w", name, err)
}
