//go:build cgo

package resident

import (
	"context"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// service keeps the tasks, and hands each call to its task.
type service struct {
	unsupported
	events *publisher
	// lockedMemory is the limit that the process started with.
	lockedMemory unix.Rlimit
	// mayHaveZombies is set by a create that failed.
	mayHaveZombies atomic.Bool

	// mu is never held while waiting for a task.
	mu    sync.Mutex
	tasks map[string]*task
	// busy counts the calls in which libcontainer may have children of its own to wait for.
	busy   int
	closed bool
}

func newService(events *publisher) (*service, error) {
	s := &service{events: events, tasks: map[string]*task{}}
	return s, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &s.lockedMemory)
}

func (s *service) find(id, execID string) (*task, error) {
	s.mu.Lock()
	t := s.tasks[id]
	s.mu.Unlock()
	if t != nil && execID == "" {
		// After a restart, containerd asks about a container whose creation it did not see end.
		if <-t.settled; t.pid.Load() != 0 {
			return t, nil
		}
	}
	return nil, status.Errorf(codes.NotFound, "task %s not found", id)
}

func (s *service) add(t *task) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return status.Error(codes.Unavailable, "bobbin-shimd is exiting: try again")
	}
	if s.tasks[t.id] != nil {
		return status.Errorf(codes.AlreadyExists, "task %s already exists", t.id)
	}
	s.tasks[t.id] = t
	return nil
}

func (s *service) forget(t *task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tasks[t.id] == t {
		delete(s.tasks, t.id)
	}
}

func (s *service) beBusy() (done func()) {
	change := func(by int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.busy += by
	}
	change(1)
	return func() { change(-1) }
}

func (s *service) closeIfEmpty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = len(s.tasks) == 0
	return s.closed
}

func (s *service) remove(t *task) error {
	defer s.beBusy()()
	err := t.delete()
	if err == nil {
		s.forget(t)
	}
	return err
}

// sweep removes what nobody else will.
func (s *service) sweep() {
	s.mu.Lock()
	tasks := slices.Collect(maps.Values(s.tasks))
	if s.busy == 0 && s.mayHaveZombies.Swap(false) {
		reapAllBut(tasks)
	}
	s.mu.Unlock()
	for _, t := range tasks {
		s.removeIfAbandoned(t)
	}
}

func (s *service) removeIfAbandoned(t *task) {
	if !t.abandoned() {
		return
	}
	if err := s.remove(t); err != nil {
		logrus.WithError(err).Errorf("cannot remove container %s", t.id)
		s.forget(t)
	}
}

// reapAllBut reaps the stages of a container's first process that libcontainer loses track of when
// they fail early. Waiting for any child would take the tasks' exit statuses too.
func reapAllBut(tasks []*task) {
	known := map[int]bool{}
	for _, t := range tasks {
		known[int(t.pid.Load())] = true
	}
	entries, _ := os.ReadDir("/proc") // the next failure tries again
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && !known[pid] {
			_, _ = unix.Wait4(pid, nil, unix.WNOHANG, nil) // most are not children
		}
	}
}

func (s *service) Create(_ context.Context, r *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	if r.Terminal || r.Checkpoint != "" {
		return nil, notSupported("terminals or checkpoints")
	}
	if earlier, err := s.find(r.ID, ""); err == nil {
		s.removeIfAbandoned(earlier)
	}
	defer s.beBusy()()
	t := newTask(r, s.events)
	if err := s.add(t); err != nil {
		return nil, err
	}
	defer func() {
		if t.pid.Load() == 0 {
			s.forget(t)
			s.mayHaveZombies.Store(true)
		}
		close(t.settled)
	}()
	if err := t.create(r, s.lockedMemory); err != nil {
		return nil, err
	}
	return &taskapi.CreateTaskResponse{Pid: t.pid.Load()}, nil
}

func (s *service) Start(_ context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	t, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	return &taskapi.StartResponse{Pid: t.pid.Load()}, t.start()
}

func (s *service) State(_ context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	t, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	return t.state(), nil
}

func (s *service) Wait(ctx context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	t, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-t.exited:
		return &taskapi.WaitResponse{ExitStatus: t.exitStatus, ExitedAt: t.exitedAt}, nil
	}
}

func (s *service) Kill(_ context.Context, r *taskapi.KillRequest) (*emptypb.Empty, error) {
	t, err := s.find(r.ID, r.ExecID)
	if err != nil {
		return nil, err
	}
	return &emptypb.Empty{}, t.kill(unix.Signal(r.Signal), r.All)
}

func (s *service) Pids(_ context.Context, r *taskapi.PidsRequest) (*taskapi.PidsResponse, error) {
	t, err := s.find(r.ID, "")
	if err != nil {
		return nil, err
	}
	return t.pids()
}

func (s *service) CloseIO(_ context.Context, r *taskapi.CloseIORequest) (*emptypb.Empty, error) {
	t, err := s.find(r.ID, r.ExecID)
	if err == nil && r.Stdin {
		t.stdio.endInput()
	}
	return &emptypb.Empty{}, err
}

func (s *service) Delete(_ context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	t, err := s.find(r.ID, r.ExecID)
	if err == nil {
		err = s.remove(t)
	}
	if err != nil {
		return nil, err
	}
	return &taskapi.DeleteResponse{Pid: t.pid.Load(), ExitStatus: t.exitStatus, ExitedAt: t.exitedAt}, nil
}

// Connect succeeds without the task too, as containerd uses it to test the connection.
func (s *service) Connect(_ context.Context, r *taskapi.ConnectRequest) (*taskapi.ConnectResponse, error) {
	reply := &taskapi.ConnectResponse{ShimPid: uint32(os.Getpid())}
	if t, err := s.find(r.ID, ""); err == nil {
		reply.TaskPid = t.pid.Load()
	}
	return reply, nil
}

// Shutdown follows every container, and the process stays for the next.
func (s *service) Shutdown(context.Context, *taskapi.ShutdownRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, nil
}
