package fetch

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"hash"
	"io"
	"sync"
	"sync/atomic"
)

const (
	// Small enough to be hashed while it is still in the processor's cache.
	hashBlock     = 256 << 10
	blocksWaiting = 16
)

var hashBlocks = sync.Pool{New: func() any { return new([hashBlock]byte) }}

func recycle(block []byte) { hashBlocks.Put((*[hashBlock]byte)(block[:hashBlock])) }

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
	// hashed takes each block afterwards.
	hashed func(block []byte)
}

// newDigester must be followed by finish.
func newDigester(body io.Reader) *digester {
	d := &digester{body: body, sum: sha256.New(), hashed: recycle}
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
	d.note(err)
	return n, d.err
}

// WriteTo saves Read's copy. Each block is read, hashed and written in place, by three goroutines in a row.
func (d *digester) WriteTo(w io.Writer) (written int64, err error) {
	d.flush()
	hashed := make(chan []byte, blocksWaiting)
	var failed atomic.Bool
	var writing sync.WaitGroup
	writing.Go(func() {
		for block := range hashed {
			if err == nil {
				var n int
				n, err = w.Write(block)
				written += int64(n)
				failed.Store(err != nil)
			}
			recycle(block)
		}
	})
	d.hashed = func(block []byte) { hashed <- block }
	for d.err == nil && !failed.Load() {
		n, readErr := d.body.Read(d.space())
		d.filled(n)
		d.note(readErr)
	}
	d.flush()
	d.hashed = recycle
	close(hashed)
	writing.Wait()
	if err == nil && !isEnd(d.err) {
		err = d.err
	}
	return written, err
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

// note takes the body's error, and keeps the one to pass on.
func (d *digester) note(err error) {
	if d.err = err; d.verify != nil && isEnd(err) {
		d.err = cmp.Or(d.verify(d.finish()), err)
	}
}

func (d *digester) handOver() {
	if d.blocks == nil {
		d.blocks = make(chan []byte, blocksWaiting)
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
	d.hashed(block)
}

// flush returns when all that was read has been hashed.
func (d *digester) flush() {
	if d.blocks != nil {
		close(d.blocks)
		d.hashing.Wait()
	}
	if d.block != nil {
		d.hash(d.block)
	}
	d.blocks, d.block = nil, nil
}

// finish returns the digest, or "" if the body was not read whole.
func (d *digester) finish() string {
	d.flush()
	if !isEnd(d.err) {
		return ""
	}
	return "sha256:" + hex.EncodeToString(d.sum.Sum(nil))
}
