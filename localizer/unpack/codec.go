package unpack

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"io"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/mikelolasagasti/xz"
)

// maxWindow bounds the history that a stream may make its decoder keep: zstd --long=29.
const maxWindow = 512 << 20

var (
	errTrailing = badSource("the archive is damaged (other data follows its compressed stream): publish it again")
	errWindow   = badSource("the archive needs more than the limit of %d MiB of history to decode: "+
		"compress it with a smaller window or dictionary", maxWindow>>20)
)

// codec is a compression format.
type codec struct {
	name       string
	extensions []string
	matches    func(head []byte) bool
	// open decodes in this process. It reads every member, and zero padding after the last.
	open func(in *bufio.Reader, large bool) (io.ReadCloser, error)
	// tools are commands that decode faster, best first.
	tools [][]string
}

var (
	gzipCodec = &codec{
		name: "gzip", extensions: []string{".gz", ".gzip"}, open: openGzip,
		matches: func(head []byte) bool { return hasPrefix(head, gzipMagic) },
	}
	zstdCodec = &codec{name: "zstd", extensions: []string{".zst", ".zstd"}, open: openZstd, matches: isZstd}
	xzCodec   = &codec{
		name: "xz", extensions: []string{".xz"}, open: openXz,
		matches: func(head []byte) bool { return hasPrefix(head, "\xfd7zXZ\x00") },
		tools:   [][]string{{"xz", "-dc", "--threads=4", "--memlimit-decompress=520MiB"}},
	}
	bzip2Codec = &codec{
		name: "bzip2", extensions: []string{".bz2", ".bzip2"}, open: openBzip2,
		matches: func(head []byte) bool {
			return len(head) > 4 && hasPrefix(head, "BZh") && hasPrefix(head[4:], "1AY&SY", "\x17rE8P\x90")
		},
		tools: [][]string{{"lbzip2", "-dc", "-n4"}, {"bzip2", "-dc"}},
	}
	codecs = []*codec{gzipCodec, zstdCodec, xzCodec, bzip2Codec}
)

// decoder is a reader, and what must be done when it is no longer needed.
type decoder struct {
	io.Reader
	release func()
}

func (d decoder) Close() error {
	d.release()
	return nil
}

// decode picks the quickest way to decode in, which starts with head. Closing the result ends all
// reading of in.
func (u *run) decode(c *codec, in *bufio.Reader, head []byte, whole bool) (io.ReadCloser, error) {
	if whole {
		return c.open(in, false)
	}
	for _, tool := range c.tools {
		// These programs take a damaged later member for the end, so they get only tars, which
		// have an end marker of their own.
		if program, err := u.findTool(tool[0]); err == nil && c.holdsTar(head) {
			return u.startTool(program, tool[1:], in)
		}
	}
	ahead := newReadAhead(in)
	buffered := smallReaders.get(ahead)
	d, err := c.open(buffered, true)
	if err != nil {
		ahead.stop()
		return nil, err
	}
	output := newReadAhead(d)
	return decoder{output, func() {
		output.stop()
		ahead.stop()
		d.Close()
		smallReaders.put(buffered)
	}}, nil
}

func (c *codec) holdsTar(head []byte) bool {
	d, err := c.open(bufio.NewReader(bytes.NewReader(head)), false)
	if err != nil {
		return false
	}
	defer d.Close()
	first := make([]byte, tarBlock)
	_, err = io.ReadFull(d, first)
	return err == nil && isTar(first, false)
}

// readPadding reads what follows the last member, and returns io.EOF if that is all zeros.
func readPadding(in *bufio.Reader) error {
	for {
		data, err := in.Peek(in.Size())
		if !allZero(data) {
			return errTrailing
		}
		if err != nil {
			return err
		}
		_, _ = in.Discard(len(data))
	}
}

// readFunc makes a reader of a function.
type readFunc func(p []byte) (int, error)

func (f readFunc) Read(p []byte) (int, error) { return f(p) }

const gzipMagic = "\x1f\x8b"

var gzipReaders = sync.Pool{New: func() any { return new(gzip.Reader) }}

func openGzip(in *bufio.Reader, _ bool) (io.ReadCloser, error) {
	z := gzipReaders.Get().(*gzip.Reader)
	if err := z.Reset(in); err != nil {
		return nil, err
	}
	return decoder{readFunc(func(p []byte) (int, error) {
		for {
			z.Multistream(false)
			n, err := z.Read(p)
			if !isEOF(err) {
				return n, err
			}
			if next, _ := in.Peek(len(gzipMagic)); string(next) != gzipMagic {
				return n, readPadding(in)
			}
			if err = z.Reset(in); isEOF(err) {
				err = io.ErrUnexpectedEOF
			}
			if n > 0 || err != nil {
				return n, err
			}
		}
	}), func() { gzipReaders.Put(z) }}, nil
}

var xzReaders sync.Pool

func openXz(in *bufio.Reader, _ bool) (io.ReadCloser, error) {
	z, pooled := xzReaders.Get().(*xz.Reader)
	var err error
	if pooled {
		err = z.Reset(in)
	} else {
		z, err = xz.NewReader(in, maxWindow)
	}
	if err != nil {
		return nil, xzError(err)
	}
	return decoder{readFunc(func(p []byte) (int, error) {
		n, err := z.Read(p)
		return n, xzError(err)
	}), func() { xzReaders.Put(z) }}, nil
}

func xzError(err error) error {
	switch {
	case errors.Is(err, xz.ErrMemlimit):
		return errWindow
	case errors.Is(err, xz.ErrBuf):
		return io.ErrUnexpectedEOF
	}
	return err
}

func openBzip2(in *bufio.Reader, _ bool) (io.ReadCloser, error) {
	// The decoder says this once a stream has passed its check, and two bytes that begin no other
	// have been read.
	const afterLast = bzip2.StructuralError("bad magic value in continuation file")
	z := bzip2.NewReader(in)
	return io.NopCloser(readFunc(func(p []byte) (int, error) {
		n, err := z.Read(p)
		if errors.Is(err, afterLast) {
			err = readPadding(in)
		}
		return n, err
	})), nil
}
