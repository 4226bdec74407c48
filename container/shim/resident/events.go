//go:build cgo

package resident

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/ttrpc"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// publisher sends events to containerd in order, and holds them while it is away.
type publisher struct {
	address, namespace string
	queue              chan *types.Envelope
	unsent             atomic.Int64
	client             *ttrpc.Client
	firstRefusal       sync.Once
}

func newPublisher(address, namespace string) *publisher {
	p := &publisher{address: address, namespace: namespace, queue: make(chan *types.Envelope, 4096)}
	go func() {
		for envelope := range p.queue {
			for !p.deliver(envelope) {
				time.Sleep(200 * time.Millisecond)
			}
			p.unsent.Add(-1)
		}
	}()
	return p
}

// publish drops the event if the queue is full. Wait and State do not depend on events.
func (p *publisher) publish(topic string, event proto.Message) {
	value, err := proto.Marshal(event)
	if err != nil {
		return
	}
	p.unsent.Add(1)
	select {
	case p.queue <- &types.Envelope{
		Timestamp: timestamppb.Now(), Namespace: p.namespace, Topic: "/tasks/" + topic,
		Event: &anypb.Any{TypeUrl: string(proto.MessageName(event)), Value: value},
	}:
	default:
		p.unsent.Add(-1)
	}
}

// deliver reports whether containerd answered, be it with a refusal.
func (p *publisher) deliver(envelope *types.Envelope) bool {
	if p.client == nil {
		conn, err := net.Dial("unix", p.address)
		if err != nil {
			return false
		}
		p.client = ttrpc.NewClient(conn)
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	_, err := eventsapi.NewTTRPCEventsClient(p.client).Forward(ctx, &eventsapi.ForwardRequest{Envelope: envelope})
	if _, answered := status.FromError(err); answered && !errors.Is(err, ttrpc.ErrClosed) {
		if err != nil {
			p.firstRefusal.Do(func() { logrus.WithError(err).Error("containerd refuses events") })
		}
		return true
	}
	p.client.Close()
	p.client = nil
	return false
}

func (p *publisher) flush(ctx context.Context) {
	for p.unsent.Load() > 0 && ctx.Err() == nil && !isGone(p.address) {
		time.Sleep(5 * time.Millisecond)
	}
}
