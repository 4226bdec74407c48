package unpack

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"path/filepath"
	"sync"

	"github.com/klauspost/compress/flate"

	"github.com/bobbin-run/bobbin/api/tree"
)

var errZipCutOff = damaged("zip", io.ErrUnexpectedEOF)

// Methods of compression, from PKWARE's APPNOTE, section 4.4.5.
const zipStored, zipDeflated = 0, 8

var (
	zipCodecs = map[uint16]*codec{zipDeflated: {open: openDeflate}, 12: bzip2Codec, 93: zstdCodec, 95: xzCodec}

	unreadableZipMethods = map[uint16]string{1: "Shrink", 6: "Implode", 9: "Deflate64", 14: "LZMA", 98: "PPMd"}
)

// addZip spools r, because a zip is read from its end, and has the writers decode its files.
// notZip is the error for data that has no zip directory.
func (b *builder) addZip(r io.Reader, notZip error) (err error) {
	s, err := b.spool(r)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			b.fail(err)
		}
		err = b.queue.wait() // the writers read from the spool
		s.Close()
	}()
	directory, err := openZipDirectory(s, s.size)
	if errors.Is(err, errNoZipDirectory) {
		return notZip
	} else if err != nil {
		return damaged("zip", err)
	}
	if directory.count > uint64(b.maxEntries) {
		return b.tooManyEntries()
	}
	for {
		member, err := directory.next()
		if isEOF(err) {
			return nil
		} else if err != nil {
			return damaged("zip", err)
		}
		if member.kind.regular() {
			member.content = func(emit func([]byte) error) error { return member.decode(s, emit) }
		} else if name, _ := cleanPath(member.name); member.kind == kindSymlink && b.wanted(name) {
			if err := member.readTarget(s); err != nil {
				return err
			}
		}
		if err := b.add(member.entry); err != nil {
			return err
		}
	}
}

func (m *zipMember) readTarget(zip io.ReaderAt) error {
	if m.size > tree.MaxPath {
		return nil // and so the link has no valid target
	}
	return m.decode(zip, func(part []byte) error {
		m.target += string(part)
		return nil
	})
}

// decode is the member's content, checked against the directory's size and CRC.
func (m *zipMember) decode(zip io.ReaderAt, emit func([]byte) error) error {
	explain := func(err error) error {
		return damaged("zip", fmt.Errorf("%s: %w", shown(m.name), err))
	}
	c, known := zipCodecs[m.method]
	switch {
	case m.encrypted:
		return badSource("%s in the zip is encrypted: pack it again without a password", shown(m.name))
	case !known && m.method != zipStored:
		return badSource("%s in the zip is compressed with %s, which cannot be read: pack it again with Deflate",
			shown(m.name), cmp.Or(unreadableZipMethods[m.method], fmt.Sprint("method ", m.method)))
	}
	data, err := m.locate(zip)
	if err != nil {
		return explain(err)
	}
	if known {
		in := smallReaders.get(data)
		defer smallReaders.put(in)
		decoder, err := c.open(in, false)
		if err != nil {
			return explain(err)
		}
		defer decoder.Close()
		data = decoder
	}
	crc, left := uint32(0), m.size
	err = contentOf(data, explain)(func(part []byte) error {
		if left -= int64(len(part)); left < 0 {
			return explain(errors.New("longer than its stated size"))
		}
		crc = crc32.Update(crc, crc32.IEEETable, part)
		return emit(part)
	})
	if err == nil && (left > 0 || crc != m.crc) {
		return explain(errors.New("wrong checksum"))
	}
	return err
}

var flateReaders = sync.Pool{New: func() any { return flate.NewReader(nil) }}

func openDeflate(in *bufio.Reader, _ bool) (io.ReadCloser, error) {
	z := flateReaders.Get().(io.Reader)
	return decoder{z, func() { flateReaders.Put(z) }}, z.(flate.Resetter).Reset(in, nil)
}

// spool is a copy of the input in a file that has no name.
type spool struct {
	input
	size int64
	fail func(error)
}

func (b *builder) spool(r io.Reader) (_ *spool, err error) {
	scratch := b.top.folder
	if b.Scratch != "" {
		if scratch, err = b.openFolder(filepath.Clean(b.Scratch)); err != nil {
			return nil, writeError(".", err)
		}
		defer scratch.Close()
	}
	if err := b.room.take(entryCost); err != nil {
		return nil, err
	}
	name := "zip-" + rand.Text()
	out, err := scratch.create(name, 0o600)
	if err != nil {
		return nil, writeError(".", err)
	}
	s := &spool{fail: b.fail}
	s.input, err = scratch.read(name)
	opened := err == nil
	if err = writeError(".", cmp.Or(err, scratch.remove(name))); err == nil {
		err = contentOf(r, func(err error) error { return err })(func(part []byte) error {
			s.size += int64(len(part))
			return b.writePart(out, ".", part, s.size-int64(len(part)))
		})
	}
	if err = cmp.Or(err, writeError(".", out.Close())); err != nil && opened {
		s.Close()
	}
	return s, err
}

// ReadAt fails the run with a fault of the disk, before it can be taken for damage to the zip.
func (s *spool) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 || offset > s.size {
		return 0, io.EOF
	}
	n, err := s.input.ReadAt(p, offset)
	if err != nil && !isEOF(err) {
		s.fail(readError(".", err))
	}
	return n, err
}
