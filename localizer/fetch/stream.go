package fetch

import (
	"context"
	"errors"
	"io"
)

// A try that brought this much shows that the source works, so a long download may break often.
const forgivingBytes = 4 << 20

var errCutShort = errors.New("the connection closed before the end of the data")

// stream reads a source from start to end over as many connections as it takes.
type stream struct {
	ctx   context.Context
	meter *Meter
	retry *retrier
	// open continues at an offset. It is nil if the source cannot do that.
	open func(ctx context.Context, from int64) (io.ReadCloser, error)
	// size is negative while it is unknown.
	size, offset int64

	// body is nil between connections, and started at the offset bodyFrom.
	body     io.ReadCloser
	bodyFrom int64
}

func (s *stream) Read(p []byte) (int, error) {
	for s.offset != s.size && len(p) > 0 {
		n, err := s.readOnce(p)
		s.offset += int64(n)
		s.meter.add(n)
		if err != nil {
			err = s.recover(err)
		}
		if n > 0 || err != nil {
			return n, err
		}
	}
	if s.offset == s.size {
		return 0, io.EOF
	}
	return 0, nil
}

func (s *stream) readOnce(p []byte) (int, error) {
	if s.body == nil {
		s.bodyFrom = s.offset
		body, err := s.open(s.ctx, s.offset)
		if errors.Is(err, io.EOF) {
			return 0, errCutShort
		} else if err != nil {
			return 0, err
		}
		s.body = body
	}
	if s.size >= 0 {
		p = p[:min(int64(len(p)), s.size-s.offset)]
	}
	return s.body.Read(p)
}

// recover returns nil if reading can go on after a connection ended with err.
func (s *stream) recover(err error) error {
	s.hangUp()
	brought := s.offset - s.bodyFrom
	ended := isEnd(err)
	switch {
	case ended && s.size < 0:
		s.size = s.offset
		return nil
	case s.offset == s.size, ended && brought > 0 && s.open != nil:
		// A server may answer with less than the range that was asked for.
		return nil
	case ended, errors.Is(err, io.ErrUnexpectedEOF):
		err = errCutShort
	}
	if s.open == nil {
		return startAgain{err}
	}
	if brought >= forgivingBytes {
		s.retry.forgive()
	}
	return s.retry.wait(s.ctx, err)
}

func (s *stream) hangUp() {
	if s.body != nil {
		s.body.Close()
		s.body = nil
	}
}

func (s *stream) Close() error {
	s.hangUp()
	return nil
}

// isEnd is strict: an error that only wraps io.EOF is a broken connection.
func isEnd(err error) bool { return err == io.EOF } //nolint:errorlint // see above

// skip drops the first bytes of a body that starts too early.
func skip(body io.ReadCloser, n int64) (io.ReadCloser, error) {
	if _, err := io.CopyN(io.Discard, body, n); err != nil {
		body.Close()
		return nil, err
	}
	return body, nil
}
