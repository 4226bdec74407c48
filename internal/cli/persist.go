package cli

import (
	"context"
	"errors"
	"io"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/cenkalti/backoff/v5"
)

// persist repeats a call until the manager is back. A manager that was never reached gets no second try.
func (a *app) persist(ctx context.Context, call func() error) error {
	// A call that lasted longer than a dead connection can was served, and its end is a new outage.
	const served = 30 * time.Second
	pauses := &backoff.ExponentialBackOff{InitialInterval: 50 * time.Millisecond, MaxInterval: time.Second, Multiplier: 2, RandomizationFactor: 0.5}
	var outage time.Time
	for {
		started := time.Now()
		err := call()
		if err == nil || ctx.Err() != nil || !a.reached.Load() || !transient(err) {
			return err
		}
		if outage.IsZero() || time.Since(started) > served {
			outage = time.Now()
			pauses.Reset()
		}
		if time.Since(outage) > a.patience {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(pauses.NextBackOff()):
		}
	}
}

// transient reports whether the same call may work once the manager has restarted.
func transient(err error) bool {
	rpc, ok := errors.AsType[*connect.Error](err)
	if !ok || untrusted(err) {
		return false
	}
	switch rpc.Code() {
	case connect.CodeUnavailable, connect.CodeCanceled:
		return true
	case connect.CodeUnauthenticated, connect.CodePermissionDenied, connect.CodeUnimplemented, connect.CodeResourceExhausted:
		return false
	default:
		// A connection that breaks in mid-message shows as one of several codes.
		return !rpc.IsRemote()
	}
}

// call makes, with persist, a call that is safe to repeat.
func call[Request, Response any](ctx context.Context, a *app, method func(context.Context, Request) (Response, error), request Request) (Response, error) {
	var response Response
	err := a.persist(ctx, func() (err error) {
		response, err = method(ctx, request)
		return err
	})
	return response, err
}

type stream[M any] interface {
	Receive() (M, error)
	Close() error
}

// errEnough, from a handler, ends a stream or a listing without an error.
var errEnough = errors.New("no more messages are needed")

func ignoreEnough(err error) error {
	if errors.Is(err, errEnough) {
		return nil
	}
	return err
}

// receive hands each message of a stream to handle.
func receive[M any](s stream[M], handle func(M) error) error {
	defer s.Close()
	for {
		message, err := s.Receive()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = handle(message)
		}
		if err != nil {
			return ignoreEnough(err)
		}
	}
}

// eachPage fetches pages until fetch returns no token.
func eachPage(fetch func(token string) (next string, err error)) error {
	for token := ""; ; {
		var err error
		if token, err = fetch(token); err != nil || token == "" {
			return err
		}
	}
}
