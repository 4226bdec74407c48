package fetch

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"sync"
)

// Small enough to be hashed while it is still in the processor's cache.
const hashBlock = 256 << 10

var hashBlocks = sync.Pool{New: func() any { return new([hashBlock]byte) }}

// digester passes a body on, and hashes it on another core.
type digester struct {
	body io.Reader
	size int64
	err  error

	block  []byte
	blocks chan []byte
	digest chan string
}

// newDigester must be followed by finish.
func newDigester(body io.Reader) *digester {
	d := &digester{body: body, blocks: make(chan []byte, 16), digest: make(chan string, 1)}
	go func() {
		sum := sha256.New()
		for block := range d.blocks {
			sum.Write(block)
			hashBlocks.Put((*[hashBlock]byte)(block[:hashBlock]))
		}
		d.digest <- "sha256:" + hex.EncodeToString(sum.Sum(nil))
	}()
	return d
}

func (d *digester) Read(p []byte) (int, error) {
	if d.err != nil {
		return 0, d.err
	}
	var n int
	n, d.err = d.body.Read(p)
	d.size += int64(n)
	for rest := p[:n]; len(rest) > 0; {
		if d.block == nil {
			d.block = hashBlocks.Get().(*[hashBlock]byte)[:0]
		}
		fits := min(len(rest), hashBlock-len(d.block))
		d.block, rest = append(d.block, rest[:fits]...), rest[fits:]
		if len(d.block) == hashBlock {
			d.blocks <- d.block
			d.block = nil
		}
	}
	return n, d.err
}

// finish returns the digest, or "" if the body was not read whole.
func (d *digester) finish() string {
	if d.block != nil {
		d.blocks <- d.block
	}
	close(d.blocks)
	if digest := <-d.digest; isEnd(d.err) {
		return digest
	}
	return ""
}
