package unpack

import (
	"context"
	"io"
	"runtime"
	"sync"
)

const (
	bufferSize = 512 << 10
	// maxBuffers bounds how far the reader of the archive gets ahead of the disk.
	maxBuffers = 16
	// maxBatch keeps a batch of tiny files to a few milliseconds' work.
	maxBatch = 256
	// maxWriters is low because more only wait for the file system's locks.
	maxWriters = 4
)

type buffer = [bufferSize]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// batch is a run of jobs for one writer, and the buffer that holds their data.
type batch struct {
	jobs   []func() error
	buffer *buffer
	used   int
}

// queue lets the goroutine that reads an archive go on while others write its files. Batches run
// in no particular order. Only that one goroutine may call its methods.
type queue struct {
	*run
	next    batch
	batches chan batch
	lent    chan struct{} // one for each buffer in use
	running sync.WaitGroup
	writers int
}

func newQueue(u *run) *queue {
	return &queue{run: u, batches: make(chan batch, maxBuffers), lent: make(chan struct{}, maxBuffers)}
}

func (q *queue) borrow() (*buffer, error) {
	select {
	case q.lent <- struct{}{}:
		return buffers.Get().(*buffer), nil
	case <-q.ctx.Done():
		return nil, context.Cause(q.ctx)
	}
}

func (q *queue) giveBack(b *buffer) {
	buffers.Put(b)
	<-q.lent
}

// space returns memory for the data of the next job, of at most bufferSize bytes.
func (q *queue) space(size int) (data []byte, err error) {
	if q.next.used+size > bufferSize {
		q.flush()
	}
	if q.next.buffer == nil {
		if q.next.buffer, err = q.borrow(); err != nil {
			return nil, err
		}
	}
	q.next.used += size
	return q.next.buffer[q.next.used-size : q.next.used], nil
}

func (q *queue) add(job func() error) {
	if q.next.jobs = append(q.next.jobs, job); len(q.next.jobs) == maxBatch {
		q.flush()
	}
}

// flush hands over the jobs that have been added.
func (q *queue) flush() {
	if len(q.next.jobs) == 0 {
		return
	}
	if q.writers < min(runtime.GOMAXPROCS(0), maxWriters) {
		q.writers++
		q.goroutines.Go(q.write)
	}
	q.running.Add(1)
	q.batches <- q.next
	q.next = batch{}
}

// wait returns when every job has run, or been dropped because the run failed.
func (q *queue) wait() error {
	// A small archive is a single batch, and then needs no writer at all.
	q.runBatch(q.next)
	q.next = batch{}
	q.running.Wait()
	return context.Cause(q.ctx)
}

// stop ends the writers once they have been through the batches.
func (q *queue) stop() { close(q.batches) }

func (q *queue) write() {
	for b := range q.batches {
		q.runBatch(b)
		q.running.Done()
	}
}

func (q *queue) runBatch(b batch) {
	for _, job := range b.jobs {
		if q.ctx.Err() != nil {
			break
		}
		if err := job(); err != nil {
			q.fail(err)
		}
	}
	if b.buffer != nil {
		q.giveBack(b.buffer)
	}
}

// stream passes all of r to a consumer, which start must set going on another goroutine.
func (q *queue) stream(r io.Reader, start func(content)) error {
	parts := make(chan []byte, maxBuffers)
	defer close(parts)
	start(func(emit func([]byte) error) error {
		for part := range parts {
			err := emit(part)
			q.giveBack((*buffer)(part[:bufferSize]))
			if err != nil {
				return err
			}
		}
		return nil
	})
	for {
		b, err := q.borrow()
		if err != nil {
			return err
		}
		n, ended, err := readPart(r, b[:])
		parts <- b[:n]
		if ended || err != nil {
			return err
		}
	}
}
