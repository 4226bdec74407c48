package unpack

import (
	"bufio"
	"context"
	"io"
	"sync"
)

// source is the caller's reader. Its error fails the run before any decoder can misread it.
type source struct {
	*run
	reader io.Reader
	err    error
}

func (s *source) Read(p []byte) (n int, err error) {
	if s.err == nil {
		s.err = context.Cause(s.ctx)
	}
	if s.err == nil {
		if n, s.err = s.reader.Read(p); s.err != nil && !isEOF(s.err) {
			s.fail(s.err)
		}
	}
	return n, s.err
}

// decoded is the output of a decoder. Its first error is explained, and is all that follows.
type decoded struct {
	reader io.Reader
	format string
	err    error
}

func (d *decoded) Read(p []byte) (n int, err error) {
	if d.err == nil {
		if n, d.err = d.reader.Read(p); !isEOF(d.err) {
			d.err = damaged(d.format, d.err)
		}
	}
	return n, d.err
}

// readerPool lends buffered readers of one size.
type readerPool struct {
	size int
	pool sync.Pool
}

var (
	// An input that ends within its head is too small to be worth a process or a goroutine. The
	// head also holds bzip2's largest block, which is needed to see the first decoded byte.
	headReaders = readerPool{size: 1 << 20}
	// These are small, so that the data of larger files goes past them without a copy.
	smallReaders = readerPool{size: 32 << 10}
)

func (p *readerPool) get(r io.Reader) *bufio.Reader {
	b, ok := p.pool.Get().(*bufio.Reader)
	if !ok {
		b = bufio.NewReaderSize(nil, p.size)
	}
	b.Reset(r)
	return b
}

func (p *readerPool) put(b *bufio.Reader) {
	b.Reset(nil)
	p.pool.Put(b)
}

// readAhead has a goroutine of its own do the work of a reader: the caller's download, or a decoder.
type readAhead struct {
	parts chan []byte
	// err is set before parts is closed.
	err           error
	current, rest []byte
	stopped       chan struct{}
}

func newReadAhead(r io.Reader) *readAhead {
	a := &readAhead{parts: make(chan []byte, 8), stopped: make(chan struct{})}
	go func() {
		defer close(a.parts)
		for a.err == nil {
			b := buffers.Get().(*buffer)
			var n int
			var ended bool
			if n, ended, a.err = readPart(r, b[:]); ended {
				a.err = io.EOF
			}
			select {
			case a.parts <- b[:n]:
			case <-a.stopped:
				a.err = io.ErrClosedPipe
			}
		}
	}()
	return a
}

func (a *readAhead) Read(p []byte) (int, error) {
	for len(a.rest) == 0 {
		if a.current != nil {
			buffers.Put((*buffer)(a.current[:bufferSize]))
		}
		if a.current = <-a.parts; a.current == nil {
			return 0, a.err
		}
		a.rest = a.current
	}
	n := copy(p, a.rest)
	a.rest = a.rest[n:]
	return n, nil
}

// stop returns when the goroutine has ended.
func (a *readAhead) stop() {
	close(a.stopped)
	for range a.parts { // only the end matters
	}
}
