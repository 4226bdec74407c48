package unpack

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	"github.com/bobbin-run/bobbin/api/failure"
)

// Checksum recomputes Summary.Checksum from the file or directory at path. It covers names, types,
// execute bits, link targets and contents, and not owners or times. It finds accidents; it is not
// a cryptographic digest. If path is missing, the error is fs.ErrNotExist.
func Checksum(ctx context.Context, path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", readError(".", err)
	}
	parent, err := openNative(filepath.Dir(path))
	if err != nil {
		return "", readError(".", err)
	}
	defer parent.Close()
	s := newScanner(ctx, new(tally))
	if err := s.add(place{parent, filepath.Base(path), "."}); err != nil {
		return "", err
	}
	return s.tally.summary().Checksum, nil
}

// tally sums a hash of each entry, so entries can be added in any order, from any goroutine.
type tally struct {
	files, bytes atomic.Int64
	sum          atomic.Uint64
	// stale says that an entry was replaced, so the tally must be taken again from the disk.
	stale atomic.Bool
}

// add takes the hash of a file's content or of a link's target.
func (t *tally) add(k kind, path string, content uint64, bytes int64) {
	record := append(make([]byte, 0, 256), byte(k))
	record = binary.LittleEndian.AppendUint64(record, content)
	t.sum.Add(xxh3.Hash(append(record, path...)))
	t.bytes.Add(bytes)
	if k != kindDirectory {
		t.files.Add(1)
	}
}

func (t *tally) summary() Summary {
	return Summary{Files: t.files.Load(), Bytes: t.bytes.Load(), Checksum: fmt.Sprintf("xxh3:%016x", t.sum.Load())}
}

// scanner adds what is on the disk to a tally.
type scanner struct {
	ctx   context.Context
	tally *tally
	// linked has the content hashes of files with several names, by inode, so each is read once.
	linked map[uint64]uint64
}

func newScanner(ctx context.Context, t *tally) *scanner {
	return &scanner{ctx, t, map[uint64]uint64{}}
}

func (s *scanner) add(at place) error {
	if err := context.Cause(s.ctx); err != nil {
		return err
	}
	found, err := at.folder.lstat(at.name)
	if err != nil {
		return readError(at.path, err)
	}
	if found.kind == kindDirectory {
		dir, err := at.folder.open(at.name)
		if err != nil {
			return readError(at.path, err)
		}
		defer dir.Close()
		return s.addDirectory(dir, at.path)
	}
	if _, seen := s.linked[found.inode]; seen || !found.kind.regular() {
		found.size = 0
	}
	content, err := s.content(at, found)
	s.tally.add(found.kind, at.path, content, found.size)
	return err
}

func (s *scanner) addDirectory(dir folder, path string) error {
	s.tally.add(kindDirectory, path, 0, 0)
	err := eachName(dir, func(name string) error { return s.add(place{dir, name, join(path, name)}) })
	if _, explained := errors.AsType[*failure.Error](err); explained || s.ctx.Err() != nil {
		return err
	}
	return readError(path, err)
}

// content hashes a file's bytes or a link's target.
func (s *scanner) content(at place, found status) (uint64, error) {
	if found.kind == kindSymlink {
		target, err := at.folder.readlink(at.name)
		return xxh3.HashString(target), readError(at.path, err)
	}
	if sum, seen := s.linked[found.inode]; seen || !found.kind.regular() {
		return sum, nil
	}
	f, err := at.folder.read(at.name)
	if err != nil {
		return 0, readError(at.path, err)
	}
	defer f.Close()
	var hash xxh3.Hasher
	err = contentOf(f, func(err error) error { return readError(at.path, err) })(func(part []byte) error {
		_, _ = hash.Write(part)
		return context.Cause(s.ctx)
	})
	if found.links > 1 {
		s.linked[found.inode] = hash.Sum64()
	}
	return hash.Sum64(), err
}
