package unpack

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
)

const (
	tarBlock = 512
	// maxSparse bounds the length of an archive's sparse files. Holes take no room, but they take
	// time: about two minutes for this much.
	maxSparse = 1 << 40

	// GNU's types that archive/tar does not name.
	typeDumpDirectory, typeVolumeLabel, typeContinued = 'D', 'V', 'M'
)

// isTar knows a tar by the checksum of its first header, as the oldest format has no magic. An
// empty one is a few blocks of zeros and nothing more: disk images also start with zeros.
func isTar(head []byte, whole bool) bool {
	const sumFrom, sumTo = 148, 156
	if len(head) < tarBlock {
		return false
	}
	sum := int64(' ' * (sumTo - sumFrom))
	for i, c := range head[:tarBlock] {
		if i < sumFrom || i >= sumTo {
			sum += int64(c)
		}
	}
	stated, err := strconv.ParseInt(string(bytes.Trim(head[sumFrom:sumTo], " \x00")), 8, 32)
	return err == nil && stated == sum || whole && len(head)%tarBlock == 0 && allZero(head)
}

// hasTarMagic finds a tar whose first header is damaged or cut off.
func hasTarMagic(head []byte) bool {
	const at = 257
	return len(head) > at && hasPrefix(head[at:], "ustar\x0000", "ustar  \x00")
}

// position counts the bytes that have been read, and notes an attempt to read past the end.
type position struct {
	reader    io.Reader
	offset    int64
	exhausted bool
}

func (p *position) Read(data []byte) (int, error) {
	n, err := p.reader.Read(data)
	p.offset += int64(n)
	p.exhausted = isEOF(err) && n < len(data)
	return n, err
}

func (b *builder) addPlainTar() error {
	in := smallReaders.get(b.source)
	defer smallReaders.put(in)
	if _, err := in.Peek(1); isEOF(err) {
		return nil
	}
	return b.addTar(in)
}

func (b *builder) addTar(r io.Reader) error {
	in := &position{reader: r}
	archive := tar.NewReader(in)
	data := &decoded{reader: archive, format: "tar"}
	var sparseBytes int64
	for {
		start := (in.offset + tarBlock - 1) &^ (tarBlock - 1)
		header, err := archive.Next()
		// Package tar, like GNU tar, accepts an archive that stops between entries. That one is
		// cut off, unless it has at least the first of the two blocks that mark the end.
		if isEOF(err) && (!in.exhausted || in.offset-start == tarBlock && start > 0) {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return damaged("tar", err)
		}
		e, err := tarEntry(header)
		if err != nil {
			return err
		}
		if e.sparse {
			if sparseBytes += min(max(e.size, 0), maxSparse+1); sparseBytes > maxSparse {
				return badSource("the archive's sparse files are longer than the limit of 1 TiB, with %s", shown(e.name))
			}
		}
		e.data, data.err = data, nil
		if err := b.add(e); err != nil {
			return err
		}
		if err := b.drain(data); err != nil {
			return err
		}
	}
}

// drain reads what is left of an entry or of a compressed stream, whose check comes at its end.
func (u *run) drain(r io.Reader) error {
	b := buffers.Get().(*buffer)
	defer buffers.Put(b)
	for u.ctx.Err() == nil {
		if _, ended, err := readPart(r, b[:]); ended || err != nil {
			return err
		}
	}
	return context.Cause(u.ctx)
}

func tarEntry(h *tar.Header) (entry, error) {
	e := entry{name: h.Name, modified: h.ModTime, target: h.Linkname, size: h.Size}
	switch h.Typeflag {
	case tar.TypeDir, typeDumpDirectory:
		e.kind = kindDirectory
	case tar.TypeSymlink:
		e.kind = kindSymlink
	case tar.TypeLink:
		e.kind = kindHardLink
	case tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
		e.kind = kindSpecial
	case tar.TypeXGlobalHeader, typeVolumeLabel:
		e = entry{kind: kindSpecial}
	case typeContinued:
		return e, badSource("the archive is one volume of several: pack it as a single file")
	default: // POSIX makes a regular file of any other type
		e.kind, e.target = kindOfFile(h.Mode&0o111 != 0), ""
		if strings.HasSuffix(h.Name, "/") {
			e.kind = kindDirectory
		}
	}
	e.sparse = h.Typeflag == tar.TypeGNUSparse
	for key := range h.PAXRecords {
		e.sparse = e.sparse || strings.HasPrefix(key, "GNU.sparse.")
	}
	return e, nil
}
