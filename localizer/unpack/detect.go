package unpack

import (
	"bufio"
	"bytes"
	"errors"
	"net/http"
	"path"
	"slices"
	"strings"
)

// addArchive tells the format from the first bytes. Tar goes first, since it starts with a name
// that may look like anything.
func (b *builder) addArchive() error {
	in := headReaders.get(b.source)
	defer headReaders.put(in)
	head, err := in.Peek(in.Size())
	if err != nil && !isEOF(err) {
		return err
	}
	whole := err != nil
	if isTar(head, whole) {
		return b.addTar(in)
	}
	for _, c := range codecs {
		if c.matches(head) {
			return b.addCompressed(c, in, head, whole)
		}
	}
	switch {
	case isZip(head):
		return b.addZip(in, errZipCutOff)
	case hasTarMagic(head):
		return b.addTar(in)
	case hasPrefix(head, "#!") && bytes.Contains(head, []byte(zipLocalMagic)):
		return b.addZip(in, errZipCutOff)
	case mayPrecedeZip(head):
		return b.addZip(in, notArchive(head))
	}
	return notArchive(head)
}

func (b *builder) addCompressed(c *codec, in *bufio.Reader, head []byte, whole bool) (err error) {
	decoder, err := b.decode(c, in, head, whole)
	if err != nil {
		return damaged(c.name, err)
	}
	defer func() {
		if err != nil {
			b.fail(err) // first, as it is what stops the decoder's goroutines
		}
		decoder.Close()
	}()
	out := smallReaders.get(&decoded{reader: decoder, format: c.name})
	defer smallReaders.put(out)
	head, err = out.Peek(out.Size()) // an error comes again after these bytes
	switch {
	case isTar(head, isEOF(err)), hasTarMagic(head) && !isZip(head):
		if err := b.addTar(out); err != nil {
			return err
		}
		// The end marker has shown that the tar is whole, whatever follows the compressed stream.
		if err := b.drain(out); !errors.Is(err, errTrailing) {
			return err
		}
		return nil
	case isZip(head):
		return b.addZip(out, errZipCutOff)
	}
	return b.add(entry{name: loneName(b.Name, c), kind: kindFile, data: out, size: -1})
}

// loneName is what the codec's own program would call the decoded file.
func loneName(source string, c *codec) string {
	name := path.Base(source)
	if extension := path.Ext(name); slices.Contains(c.extensions, strings.ToLower(extension)) {
		name = strings.TrimSuffix(name, extension)
	}
	if strings.Trim(name, "./") == "" {
		return "data"
	}
	return name
}

func hasPrefix(data []byte, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return bytes.HasPrefix(data, []byte(p)) })
}

func isZip(head []byte) bool {
	return hasPrefix(head, zipLocalMagic, zipEndMagic, zip64EndMagic, "PK00", "PK\x07\x08")
}

// mayPrecedeZip allows for executable jars and self-extracting programs, which only their end
// shows to be zips.
func mayPrecedeZip(head []byte) bool {
	return hasPrefix(head, "#!", "\x7fELF", "MZ") || bytes.Contains(head, []byte(zipLocalMagic))
}

func notArchive(head []byte) error {
	switch seen := http.DetectContentType(bytes.TrimPrefix(head, []byte("\ufeff"))); {
	case len(head) == 0:
		return badSource("not an archive: the source is empty")
	case strings.HasPrefix(seen, "text/html"):
		return badSource("not an archive: the server sent HTML; check the address, and whether it needs a credential")
	case hasPrefix(head, "version https://git-lfs"):
		return badSource("not an archive: this is a Git LFS pointer; use the address of the file itself")
	}
	return badSource("not an archive (tar or zip, plain or under gzip, zstd, xz or bzip2): to use it as it is, give it the type file")
}
