package unpack

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"

	"github.com/zeebo/xxh3"
)

// content gives a file's bytes to emit, in order.
type content func(emit func(part []byte) error) error

// contentOf reads r on the goroutine that takes the content, and has its errors explained.
func contentOf(r io.Reader, explain func(error) error) content {
	return func(emit func([]byte) error) error {
		b := buffers.Get().(*buffer)
		defer buffers.Put(b)
		for {
			n, ended, err := readPart(r, b[:])
			if err != nil {
				return explain(err)
			}
			if err := emit(b[:n]); ended || err != nil {
				return err
			}
		}
	}
}

// writeFunc makes a writer of a function.
type writeFunc func(part []byte) error

func (f writeFunc) Write(part []byte) (int, error) { return len(part), f(part) }

// readPart is io.ReadFull, except that it keeps the end of r apart from r's own ErrUnexpectedEOF.
func readPart(r io.Reader, part []byte) (n int, ended bool, err error) {
	for n < len(part) && err == nil {
		var more int
		more, err = r.Read(part[n:])
		n += more
	}
	if isEOF(err) {
		return n, true, nil
	}
	return n, false, err
}

// isEOF is strict: an error that only wraps io.EOF, as a dropped connection's may, is no clean end.
func isEOF(err error) bool { return err == io.EOF } //nolint:errorlint // see above

// claim runs create, and if an earlier entry has the name, removes that and runs it again.
func (u *run) claim(at place, create func() error) error {
	err := create()
	if errors.Is(err, fs.ErrExist) {
		u.tally.stale.Store(true)
		if err = at.folder.remove(at.name); errors.Is(err, fs.ErrExist) {
			return badSource("%s in the archive would replace a directory that has contents: rename one of them", shown(at.path))
		} else if err == nil {
			err = create()
		}
	}
	return writeError(at.path, err)
}

func (u *run) writeFile(at place, e entry, c content) error {
	var out output
	err := u.claim(at, func() (err error) {
		out, err = at.folder.create(at.name, u.Access.mode(e.kind == kindExecutable))
		return err
	})
	if err != nil {
		return err
	}
	return u.fillFile(out, at.path, e, c)
}

// fillFile writes a new file, adds it to the tally, and closes it.
func (u *run) fillFile(out output, path string, e entry, c content) (err error) {
	defer func() {
		if closeErr := out.Close(); err == nil {
			err = writeError(path, closeErr)
		}
	}()
	write := u.writePart
	if e.sparse {
		write = u.writeSparsePart
	}
	var hash xxh3.Hasher
	var size int64
	err = c(func(part []byte) error {
		_, _ = hash.Write(part)
		size += int64(len(part))
		return write(out, path, part, size-int64(len(part)))
	})
	if err != nil {
		return err
	}
	if e.sparse {
		err = out.Truncate(size)
	}
	if u.masked && err == nil {
		err = out.chmod(u.Access.mode(e.kind == kindExecutable))
	}
	if !e.modified.IsZero() && err == nil {
		err = out.setModified(e.modified)
	}
	u.tally.add(e.kind, path, hash.Sum64(), size)
	return writeError(path, err)
}

func (u *run) writePart(out output, path string, part []byte, offset int64) error {
	if err := context.Cause(u.ctx); err != nil {
		return err
	}
	if err := u.room.take(wholeBlocks(offset+int64(len(part))) - wholeBlocks(offset)); err != nil {
		return err
	}
	_, err := out.WriteAt(part, offset)
	return writeError(path, err)
}

var zeroBlock [blockSize]byte

func allZero(data []byte) bool {
	for len(data) > blockSize && bytes.Equal(data[:blockSize], zeroBlock[:]) {
		data = data[blockSize:]
	}
	return len(data) <= blockSize && bytes.Equal(data, zeroBlock[:len(data)])
}

// writeSparsePart leaves blocks of zeros unwritten, since archive/tar does not say where holes are.
func (u *run) writeSparsePart(out output, path string, part []byte, offset int64) error {
	for start := 0; start < len(part); {
		end := start
		for end < len(part) && !allZero(part[end:min(end+blockSize, len(part))]) {
			end = min(end+blockSize, len(part))
		}
		if end > start {
			if err := u.writePart(out, path, part[start:end], offset+int64(start)); err != nil {
				return err
			}
		}
		start = end + blockSize
	}
	return nil
}
