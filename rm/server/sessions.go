package server

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm/refusal"
	"github.com/bobbin-run/bobbin/statemachine"
)

// answerPatience is how long a node may take to begin its answer.
const answerPatience = 10 * time.Second

// sessions holds the open streams of nodes, and the calls that wait for their answers.
type sessions struct {
	mutex sync.Mutex
	last  int
	open  map[int]*session
	calls map[string]chan<- answer
}

type session struct {
	outbox *statemachine.Queue[*v1.ManagerMessage]
	end    context.CancelCauseFunc
}

// answer is a node's stream, which its caller reads until it closes done.
type answer struct {
	receive   func() (*v1.AnswerRequest, error)
	interrupt func()
	done      chan struct{}
}

func newSessions() *sessions {
	return &sessions{open: map[int]*session{}, calls: map[string]chan<- answer{}}
}

func (s *sessions) begin(end context.CancelCauseFunc) (int, *statemachine.Queue[*v1.ManagerMessage]) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.last++
	s.open[s.last] = &session{statemachine.NewQueue[*v1.ManagerMessage](), end}
	return s.last, s.open[s.last].outbox
}

func (s *sessions) hangUp(number int, why string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if session := s.open[number]; session != nil {
		session.end(refusal.WrongStatef("%s", why))
		delete(s.open, number)
	}
}

func (s *sessions) send(number int, message *v1.ManagerMessage) (sent bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	session := s.open[number]
	if session != nil {
		session.outbox.Push(message)
	}
	return session != nil
}

// takeCall ends the wait for a call's answer, and returns where the answer goes, or nil if it was taken before.
func (s *sessions) takeCall(id string) chan<- answer {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	waiter := s.calls[id]
	delete(s.calls, id)
	return waiter
}

// call asks a node, and passes on each part of its answer.
func (m *manager) call(ctx context.Context, node string, call *v1.Call, visit func(*v1.AnswerRequest) error) error {
	var session int
	if err := m.dispatcher.Query(func() { session = m.core.Nodes.Session(node) }); err != nil {
		return err
	}
	call.Id = rand.Text()
	answers := make(chan answer, 1)
	m.sessions.mutex.Lock()
	m.sessions.calls[call.Id] = answers
	m.sessions.mutex.Unlock()
	waiting, cancel := context.WithTimeout(ctx, answerPatience)
	defer cancel()
	if !m.sessions.send(session, &v1.ManagerMessage{Kind: &v1.ManagerMessage_Call{Call: call}}) {
		cancel()
	}
	var a answer
	select {
	case a = <-answers:
	case <-waiting.Done():
		if m.sessions.takeCall(call.Id) != nil {
			return fmt.Errorf("node %s does not answer", node)
		}
		a = <-answers
	}
	defer close(a.done)
	defer context.AfterFunc(ctx, a.interrupt)()
	for {
		part, err := a.receive()
		if errors.Is(err, io.EOF) || ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			return fmt.Errorf("node %s broke its answer off", node)
		}
		if err := visit(part); err != nil {
			return err
		}
	}
}
