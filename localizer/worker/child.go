package worker

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/localizer/fetch"
)

// child is one operating-system process.
type child struct {
	command *exec.Cmd
	orders  io.Writer
	stderr  firstLine
	// staging are the directories that it has mounted, with nil for one that was missing.
	staging []os.FileInfo
	// patience is how many heartbeats in a row it may miss.
	patience int

	// reports is closed, and then gone, once it and all its children have ended.
	reports chan report
	gone    chan struct{}
}

// Half a minute. Counting beats, not time, keeps a pause of the whole host from killing workers.
const missedHeartbeats = 150

// spawn starts a relay if it is given a socket.
func spawn(o Options, socket ...*os.File) (*child, error) {
	if o.UID == 0 {
		return nil, nodeFault("a worker process must not run as root")
	}
	c := &child{patience: missedHeartbeats, reports: make(chan report, 1), gone: make(chan struct{})}
	for _, dir := range o.Staging {
		info, _ := os.Stat(dir)
		c.staging = append(c.staging, info)
	}
	c.command = &exec.Cmd{
		Path: o.Program, Args: []string{Name}, Dir: "/", Stderr: &c.stderr, ExtraFiles: socket,
		// The operator's PATH says where git and xz are.
		Env:         []string{"PATH=" + os.Getenv("PATH")},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID},
	}
	var reports io.Reader
	var err error
	if c.orders, err = c.command.StdinPipe(); err == nil {
		reports, err = c.command.StdoutPipe()
	}
	if err == nil {
		err = c.command.Start()
	}
	if err != nil {
		return nil, nodeFault("cannot start a worker process: %v", err)
	}
	go c.listen(reports)
	if _, err := c.perform(context.Background(), order{Start: &o, Relay: len(socket) > 0}, Hooks{}); err != nil {
		c.kill()
		return nil, fmt.Errorf("cannot start a worker process: %w", err)
	}
	return c, nil
}

func nodeFault(format string, args ...any) error {
	return failure.Errorf(v1.Failure_NODE_FAULT, format, args...)
}

func (c *child) listen(reports io.Reader) {
	lines := bufio.NewScanner(reports)
	lines.Buffer(nil, maxMessage)
	for lines.Scan() {
		var r report
		if json.Unmarshal(lines.Bytes(), &r) != nil {
			break
		}
		c.reports <- r
	}
	// The kill fails if it has ended already, and ProcessState says how it ended.
	_ = c.command.Process.Kill()
	_ = c.command.Wait()
	close(c.gone)
	close(c.reports)
}

// kill returns when the process and its children are gone.
func (c *child) kill() {
	_ = c.command.Process.Kill()
	for {
		if _, open := <-c.reports; !open {
			return
		}
	}
}

func (c *child) alive() bool {
	select {
	case <-c.gone:
		return false
	default:
		return true
	}
}

// exchange is one order under way.
type exchange struct {
	*child
	hooks Hooks
	// tasks write to the worker, which may be stopped, and wait for room.
	tasks sync.WaitGroup
	// answers has the outcome of a request for room while asking is set.
	answers chan error
	asking  bool
	refusal error
	// directions has the answer to a question while lost is set.
	directions chan fetch.Answer
	lost       bool
}

// perform sends an order and serves the worker until it has answered, or is gone.
func (c *child) perform(ctx context.Context, o order, h Hooks) (fetch.Result, error) {
	x := &exchange{child: c, hooks: h, answers: make(chan error, 1), directions: make(chan fetch.Answer, 1)}
	defer x.tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	x.send(o)
	done, err := x.await(ctx)
	switch {
	case err != nil:
		c.kill()
		return fetch.Result{}, err
	case done.Refused && x.refusal != nil:
		return fetch.Result{}, x.refusal
	case done.Failure != nil:
		return fetch.Result{}, &failure.Error{Failure: done.Failure}
	}
	return done.Result, nil
}

// send needs no error: a worker that cannot be written to shows as dead.
func (x *exchange) send(o order) {
	x.tasks.Go(func() { _ = json.NewEncoder(x.orders).Encode(o) })
}

func (x *exchange) await(ctx context.Context) (*outcome, error) {
	beats := time.NewTicker(heartbeatInterval)
	defer beats.Stop()
	for missed := 0; missed <= x.patience; {
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-beats.C:
			missed++
		case x.refusal = <-x.answers:
			x.asking = false
			x.send(order{Granted: new(x.refusal == nil)})
		case answer := <-x.directions:
			x.lost = false
			x.send(order{Answer: &answer})
		case r, open := <-x.reports:
			missed = 0
			switch {
			case !open:
				return nil, nodeFault("the worker process died (%v)%s", x.command.ProcessState, &x.stderr)
			case r.Done != nil:
				return r.Done, nil
			case r.Room != nil && !x.asking:
				x.asking = true
				x.tasks.Go(func() { x.answers <- x.hooks.room(ctx, *r.Room) })
			case r.Question != nil && !x.lost && x.hooks.Ask != nil:
				x.lost = true
				x.tasks.Go(func() { x.directions <- x.hooks.Ask(ctx, *r.Question) })
			case r.Progress != nil && x.hooks.Progress != nil:
				x.hooks.Progress(*r.Progress)
			}
		}
	}
	return nil, nodeFault("the worker process stopped answering")
}

// firstLine keeps the start of what a dying worker prints.
type firstLine struct{ text []byte }

func (f *firstLine) Write(p []byte) (int, error) {
	const longest = 200
	f.text = append(f.text, p[:min(len(p), longest-len(f.text))]...)
	return len(p), nil
}

func (f *firstLine) String() string {
	if line, _, _ := bytes.Cut(f.text, []byte("\n")); len(line) > 0 {
		return fmt.Sprintf(": %q", line)
	}
	return ""
}
