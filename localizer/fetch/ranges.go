package fetch

import (
	"context"
	"io"
	"time"
)

// rangeLimits say when and how an object is fetched over several connections.
type rangeLimits struct {
	// smallest is the size from which that is done at all.
	smallest int64
	// It starts when the first connection, waited on for window, brings less than slow bytes a second.
	window time.Duration
	slow   float64
	// Memory is bounded by lanes times part.
	lanes int
	part  int64
}

// One connection to S3 brings about 90 MB/s. Above 200 MB/s, hashing and the disk are near their limit.
var defaultRanges = rangeLimits{smallest: 192 << 20, window: 200 * time.Millisecond, slow: 200e6, lanes: 8, part: 8 << 20}

// ranged is a stream that fetches parts ahead of its reader once its one connection proves slow.
// A part gets one try: the stream itself reads whatever the parts leave out.
type ranged struct {
	*stream
	rangeLimits
	openRange func(ctx context.Context, from, to int64) (io.ReadCloser, error)
	cancel    context.CancelFunc

	waited   time.Duration
	received int
	// next is where the next part starts; zero until there has been one.
	next  int64
	ahead []*part
}

// part's data is complete, or as complete as it will be, once done is closed.
type part struct {
	from, to int64
	data     []byte
	done     chan struct{}
}

func (r *ranged) Read(p []byte) (int, error) {
	for len(r.ahead) > 0 {
		head := r.ahead[0]
		if r.offset < head.from {
			return r.stream.Read(p[:min(int64(len(p)), head.from-r.offset)])
		}
		if !head.refused() {
			r.hangUp()
		}
		<-head.done
		if rest := head.data[r.offset-head.from:]; len(rest) > 0 {
			n := copy(p, rest)
			r.offset += int64(n)
			return n, nil
		}
		r.ahead = r.ahead[1:]
		if r.offset < head.to {
			// The origin may limit connections as well as their speed.
			r.lanes--
		}
		r.fillLanes(head.data)
	}
	start := time.Now()
	n, err := r.stream.Read(p)
	if r.next == 0 && err == nil && r.provedSlow(n, time.Since(start)) {
		r.next = r.offset + r.part
		r.fillLanes(nil)
	}
	return n, err
}

func (r *ranged) provedSlow(n int, took time.Duration) bool {
	r.received += n
	if r.waited += took; r.waited < r.window {
		return false
	}
	rate := float64(r.received) / r.waited.Seconds()
	r.received, r.waited = 0, 0
	return rate < r.slow
}

func (r *ranged) fillLanes(spare []byte) {
	for len(r.ahead) < r.lanes && r.next < r.size {
		if spare == nil {
			spare = make([]byte, r.part)
		}
		p := &part{from: r.next, to: min(r.next+r.part, r.size), data: spare[:0], done: make(chan struct{})}
		r.ahead, r.next, spare = append(r.ahead, p), p.to, nil
		go r.load(p)
	}
}

func (r *ranged) load(p *part) {
	defer close(p.done)
	body, err := r.openRange(r.ctx, p.from, p.to)
	if err != nil {
		return
	}
	defer body.Close()
	for size := int(p.to - p.from); err == nil && len(p.data) < size; {
		var n int
		n, err = body.Read(p.data[len(p.data):size])
		p.data = p.data[:len(p.data)+n]
		r.meter.add(n)
	}
}

// refused reports whether the part is known to have brought nothing.
func (p *part) refused() bool {
	select {
	case <-p.done:
		return len(p.data) == 0
	default:
		return false
	}
}

func (r *ranged) Close() error {
	r.cancel()
	for _, p := range r.ahead {
		<-p.done
	}
	return r.stream.Close()
}
