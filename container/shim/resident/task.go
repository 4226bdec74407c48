//go:build cgo

package resident

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// task is one container, which goes from created to running to stopped.
type task struct {
	id     string
	bundle bundle
	stdio  stdio
	events *publisher

	// settled is closed when the creation has ended. It succeeded if pid is set.
	settled   chan struct{}
	pid       atomic.Uint32
	container *libcontainer.Container

	// exited is closed when the exit is set.
	exited     chan struct{}
	exitStatus uint32
	exitedAt   *timestamppb.Timestamp

	// mu also keeps the task's events in order.
	mu      sync.Mutex
	status  tasktypes.Status
	deleted bool
}

func newTask(r *taskapi.CreateTaskRequest, events *publisher) *task {
	return &task{
		id: r.ID, bundle: bundle(r.Bundle), events: events, status: tasktypes.Status_CREATED,
		stdio:   stdio{stdin: r.Stdin, stdout: r.Stdout, stderr: r.Stderr},
		settled: make(chan struct{}), exited: make(chan struct{}),
	}
}

func (t *task) create(r *taskapi.CreateTaskRequest, lockedMemory unix.Rlimit) (err error) {
	config, process, err := t.bundle.load(r.ID, r.Options)
	if err != nil {
		return err
	}
	keepLockedMemoryLimit(process, lockedMemory)
	defer func() {
		if t.pid.Load() == 0 {
			t.stdio.endInput()
			err = errors.Join(err, t.bundle.release(t.container))
		}
	}()
	if err := t.bundle.prepare(r.Rootfs); err != nil {
		return err
	}
	closeOurs, err := t.stdio.connect(process)
	defer closeOurs()
	if err != nil {
		return err
	}
	if t.container, err = libcontainer.Create(t.bundle.stateDir(), r.ID, config); err != nil {
		return err
	}
	if err := t.container.Start(process); err != nil {
		return err
	}
	pid, err := process.Pid()
	if err != nil {
		return err
	}
	// The stock shim has this file too, and tools look for it.
	if err := os.WriteFile(filepath.Join(r.Bundle, "init.pid"), []byte(strconv.Itoa(pid)), 0o644); err != nil {
		_ = process.Signal(unix.SIGKILL) // it may have ended
		_, _ = process.Wait()
		return err
	}
	t.pid.Store(uint32(pid))
	t.events.publish("create", &events.TaskCreate{
		ContainerID: r.ID, Bundle: r.Bundle, Rootfs: r.Rootfs, Pid: uint32(pid),
		IO: &events.TaskIO{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr},
	})
	go t.awaitExit(process, config)
	return nil
}

func (t *task) awaitExit(process *libcontainer.Process, config *configs.Config) {
	state, _ := process.Wait() // any status but 0 is an error
	code := exitStatus(state)
	t.stdio.endInput()
	if !config.Namespaces.IsPrivate(configs.NEWPID) {
		_ = t.container.Signal(unix.SIGKILL) // the kernel has not ended the others, if there are any
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.status, t.exitStatus, t.exitedAt = tasktypes.Status_STOPPED, code, timestamppb.Now()
	if code != 0 && killedForMemory(config) {
		t.events.publish("oom", &events.TaskOOM{ContainerID: t.id})
	}
	t.events.publish("exit", &events.TaskExit{ContainerID: t.id, ID: t.id, Pid: t.pid.Load(), ExitStatus: code, ExitedAt: t.exitedAt})
	close(t.exited)
}

func exitStatus(state *os.ProcessState) uint32 {
	if state == nil {
		return 255 // containerd's "unknown"
	}
	if wait := state.Sys().(syscall.WaitStatus); wait.Signaled() {
		return 128 + uint32(wait.Signal())
	}
	return uint32(state.ExitCode())
}

// killedForMemory asks after the fact. Watching would take an inotify instance for each container,
// of which a user has 128.
func killedForMemory(config *configs.Config) bool {
	cgroup, err := manager.New(config.Cgroups)
	if err != nil {
		return false
	}
	kills, _ := cgroup.OOMKillCount() // none are known without the memory controller
	return kills > 0
}

func (t *task) start() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.status != tasktypes.Status_CREATED {
		return status.Errorf(codes.FailedPrecondition, "cannot start a task that is %s", t.status)
	}
	if err := t.container.Exec(); err != nil {
		return err
	}
	t.status = tasktypes.Status_RUNNING
	t.events.publish("start", &events.TaskStart{ContainerID: t.id, Pid: t.pid.Load()})
	return nil
}

func (t *task) state() *taskapi.StateResponse {
	t.mu.Lock()
	defer t.mu.Unlock()
	return &taskapi.StateResponse{
		ID: t.id, Bundle: string(t.bundle), Pid: t.pid.Load(), Status: t.status, ExitStatus: t.exitStatus, ExitedAt: t.exitedAt,
		Stdin: t.stdio.stdin, Stdout: t.stdio.stdout, Stderr: t.stdio.stderr,
	}
}

func (t *task) pids() (*taskapi.PidsResponse, error) {
	pids, err := t.container.Processes()
	reply := &taskapi.PidsResponse{}
	for _, pid := range pids {
		reply.Processes = append(reply.Processes, &tasktypes.ProcessInfo{Pid: uint32(pid)})
	}
	return reply, err
}

func (t *task) kill(signal unix.Signal, all bool) error {
	// KILL for the first process ends all the others.
	if all && signal != unix.SIGKILL {
		pids, err := t.container.Processes()
		if err != nil {
			return err
		}
		for _, pid := range pids {
			if pid != int(t.pid.Load()) {
				_ = unix.Kill(pid, signal) // it may have ended
			}
		}
	}
	err := t.container.Signal(signal)
	if hasEnded(err) {
		return status.Error(codes.NotFound, "process already finished")
	}
	return err
}

func hasEnded(err error) bool {
	return errors.Is(err, libcontainer.ErrNotRunning) || errors.Is(err, os.ErrProcessDone) || errors.Is(err, unix.ESRCH)
}

func (t *task) delete() error {
	switch t.state().Status {
	case tasktypes.Status_RUNNING:
		return status.Error(codes.FailedPrecondition, "cannot delete a running task: kill it first")
	case tasktypes.Status_CREATED:
		if err := t.container.Signal(unix.SIGKILL); err != nil && !hasEnded(err) {
			return err
		}
	}
	<-t.exited
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.deleted {
		return nil
	}
	if err := t.bundle.release(t.container); err != nil {
		return err
	}
	t.deleted = true
	t.events.publish("delete", &events.TaskDelete{ContainerID: t.id, Pid: t.pid.Load(), ExitStatus: t.exitStatus, ExitedAt: t.exitedAt})
	return nil
}

// abandoned reports whether containerd has given up a task that does not run, and will not delete it.
func (t *task) abandoned() bool {
	if t.pid.Load() == 0 || !t.mu.TryLock() {
		return false
	}
	defer t.mu.Unlock()
	return t.status != tasktypes.Status_RUNNING && isGone(t.bundle.stateDir())
}
