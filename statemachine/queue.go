package statemachine

import (
	"context"
	"sync"
)

// Queue hands values to one consumer without ever blocking a producer.
type Queue[T any] struct {
	mutex  sync.Mutex
	values []T
	ready  chan struct{}
}

// NewQueue returns an empty queue.
func NewQueue[T any]() *Queue[T] { return &Queue[T]{ready: make(chan struct{}, 1)} }

// Push adds a value.
func (q *Queue[T]) Push(value T) {
	q.mutex.Lock()
	q.values = append(q.values, value)
	q.mutex.Unlock()
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

// Ready yields when there may be values to take.
func (q *Queue[T]) Ready() <-chan struct{} { return q.ready }

// Take removes all values, oldest first.
func (q *Queue[T]) Take() []T {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	values := q.values
	q.values = nil
	return values
}

// Drain passes each value to consume, in order, until ctx ends or consume fails.
func (q *Queue[T]) Drain(ctx context.Context, consume func(T) error) error {
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-q.ready:
			for _, value := range q.Take() {
				if err := consume(value); err != nil {
					return err
				}
			}
		}
	}
}
