package fetch

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"hash"
	"io"
	"sync"
)

// Small enough to be hashed while it is still in the processor's cache.
const hashBlock = 256 << 10

var hashBlocks = sync.Pool{New: func() any { return new([hashBlock]byte) }}

// digester passes a body on. One that is longer than a block is hashed on another core.
type digester struct {
	body io.Reader
	size int64
	err  error
	// verify, unless nil, is told the digest at the body's end. Its error takes the place of that end.
	verify func(digest string) error

	sum     hash.Hash
	block   []byte
	blocks  chan []byte
	hashing sync.WaitGroup
}

// newDigester must be followed by finish.
func newDigester(body io.Reader) *digester {
	d := &digester{body: body, sum: sha256.New()}
	if shared, ok := body.(*swarmed); ok {
		d.verify = shared.verify
	}
	return d
}

func (d *digester) Read(p []byte) (int, error) {
	if d.err != nil {
		return 0, d.err
	}
	n, err := d.body.Read(p)
	for rest := p[:n]; len(rest) > 0; {
		fits := copy(d.space(), rest)
		d.filled(fits)
		rest = rest[fits:]
	}
	return n, d.note(err)
}

// WriteTo saves Read's copy: w gets the very blocks that are then hashed.
func (d *digester) WriteTo(w io.Writer) (written int64, _ error) {
	for d.err == nil {
		space, n := d.space(), 0
		var readErr error
		for more := 0; n < len(space) && readErr == nil; n += more {
			more, readErr = d.body.Read(space[n:])
		}
		took, writeErr := w.Write(space[:n])
		written += int64(took)
		d.filled(n)
		if _ = d.note(readErr); writeErr != nil {
			return written, writeErr
		}
	}
	if isEnd(d.err) {
		return written, nil
	}
	return written, d.err
}

// space is the free part of the current block.
func (d *digester) space() []byte {
	if d.block == nil {
		d.block = hashBlocks.Get().(*[hashBlock]byte)[:0]
	}
	return d.block[len(d.block):hashBlock]
}

func (d *digester) filled(n int) {
	d.size += int64(n)
	if d.block = d.block[:len(d.block)+n]; len(d.block) == hashBlock {
		d.handOver()
	}
}

// note takes the body's error, and returns the one to pass on.
func (d *digester) note(err error) error {
	if d.err = err; d.verify != nil && isEnd(err) {
		d.err = cmp.Or(d.verify(d.finish()), err)
	}
	return d.err
}

func (d *digester) handOver() {
	if d.blocks == nil {
		d.blocks = make(chan []byte, 16)
		d.hashing.Go(func() {
			for block := range d.blocks {
				d.hash(block)
			}
		})
	}
	d.blocks <- d.block
	d.block = nil
}

func (d *digester) hash(block []byte) {
	d.sum.Write(block)
	hashBlocks.Put((*[hashBlock]byte)(block[:hashBlock]))
}

// finish returns the digest, or "" if the body was not read whole.
func (d *digester) finish() string {
	if d.blocks != nil {
		close(d.blocks)
		d.hashing.Wait()
	}
	if d.block != nil {
		d.hash(d.block)
	}
	d.blocks, d.block = nil, nil
	if !isEnd(d.err) {
		return ""
	}
	return "sha256:" + hex.EncodeToString(d.sum.Sum(nil))
}
