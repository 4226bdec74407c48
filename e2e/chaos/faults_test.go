package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// After this much of the run the manager is no longer killed, so that what it gathers shows.
const lastStretch = 0.6

// fault is one kind of harm. Its begin returns what ends it, or errMissed.
type fault struct {
	name    string
	weight  int
	targets []string
	// It lasts between half of this and all of it.
	longest time.Duration
	begin   func(r *run, ctx context.Context, target string) (end func() error, err error)
}

var errMissed = errors.New("there was nothing to strike")

var (
	manager     = []string{"manager"}
	containerds = []string{"containerd-node-1", "containerd-node-2", "containerd-node-3"}
	workers     = []string{"worker"}
)

const (
	brief = lostAfter / 3
	// Even the shorter ones outlast the loss timer.
	long = 2*lostAfter + time.Second
)

var faults = []fault{
	{"SIGKILL agent", 5, nodes[1:], 0, (*run).kill},
	{"SIGKILL containerd", 4, containerds, 0, (*run).kill},
	{"SIGKILL manager", 3, manager, 0, (*run).kill},
	{"SIGKILL worker", 4, workers, 0, (*run).kill},
	{"SIGSTOP agent", 3, nodes, brief, (*run).freeze},
	{"SIGSTOP agent, past the loss timer", 1, nodes, long, (*run).freeze},
	{"SIGSTOP containerd", 3, containerds, brief, (*run).freeze},
	{"SIGSTOP manager", 2, manager, brief, (*run).freeze},
	{"SIGSTOP worker", 3, workers, brief, (*run).freeze},
	{"partition of a node", 3, nodes, brief, (*run).cut},
	{"partition of a node, past the loss timer", 1, nodes, long, (*run).cut},
	{"partition of the manager", 1, manager, brief, (*run).cut},
	{"corrupt peer", 3, nodes, 2 * brief, (*run).rot},
	{"flaky origin", 3, []string{"origin"}, 2 * brief, (*run).shake},
	{"full disk of a node", 2, []string{cramped}, brief, (*run).fill},
	{"full disk of the manager", 1, manager, brief, (*run).fill},
}

// strikeWhile deals the faults from a shuffled deck, so that even a short run has every kind.
// They overlap, but not with their own kind on one target.
func (r *run) strikeWhile(ctx context.Context, going func() bool) error {
	var (
		random = stream("faults", 0)
		deck   []fault
		active errgroup.Group
		busy   sync.Map
	)
	for ; going(); deck = deck[1:] {
		if len(deck) == 0 {
			for _, f := range r.faults {
				deck = append(deck, slices.Repeat([]fault{f}, f.weight)...)
			}
			random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		f := deck[0]
		target, lasts := f.targets[random.IntN(len(f.targets))], between(random, f.longest/2, f.longest)
		active.Go(func() error {
			key := fmt.Sprintf("%p %s", f.begin, target)
			if _, taken := busy.LoadOrStore(key, true); taken {
				return nil
			}
			defer busy.Delete(key)
			return r.strike(ctx, f, target, lasts)
		})
		gap := between(random, 0, r.longestGap)
		if float64(r.tally.total("faults")) > r.progress()*float64(r.minFaults)+1 {
			gap *= 2 // the attempts lag behind
		}
		pause(ctx, gap)
	}
	return active.Wait()
}

func (r *run) strike(ctx context.Context, f fault, target string, lasts time.Duration) error {
	end, err := f.begin(r, ctx, target)
	if errors.Is(err, errMissed) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s: %w", f.name, err)
	}
	r.tally.add("faults", f.name)
	r.diary.Info(f.name, "target", target, "for", lasts)
	pause(ctx, lasts)
	return end()
}

// signal waits a moment for a process to be there.
func (r *run) signal(ctx context.Context, target string, signal syscall.Signal) (*os.Process, error) {
	for range 20 {
		var process *os.Process
		if target != "worker" {
			process = r.Process(target)
		} else if pids := r.Workers(); len(pids) > 0 {
			process, _ = os.FindProcess(pids[0]) // never fails on Linux
		}
		if process != nil && process.Signal(signal) == nil {
			return process, nil
		}
		pause(ctx, 50*time.Millisecond)
	}
	return nil, errMissed
}

func (r *run) kill(ctx context.Context, target string) (func() error, error) {
	if target == "manager" && (*soak > 0 || r.progress() > lastStretch) {
		return nil, errMissed
	}
	_, err := r.signal(ctx, target, syscall.SIGKILL)
	return func() error { return nil }, err
}

func (r *run) freeze(ctx context.Context, target string) (func() error, error) {
	process, err := r.signal(ctx, target, syscall.SIGSTOP)
	return func() error {
		_ = process.Signal(syscall.SIGCONT) // it may have been killed meanwhile
		return nil
	}, err
}

func (r *run) cut(_ context.Context, target string) (func() error, error) {
	return r.hosts[target].Heal, r.hosts[target].Cut()
}

func (r *run) shake(context.Context, string) (func() error, error) {
	r.origin.flaky.Store(true)
	return func() error {
		r.origin.flaky.Store(false)
		return nil
	}, nil
}

// fill shrinks a daemon's disk to what is on it.
func (r *run) fill(_ context.Context, target string) (func() error, error) {
	dir := filepath.Join(r.Dir, target)
	resize := func(size string) error { return unix.Mount("", dir, "", unix.MS_REMOUNT, size) }
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return nil, err
	}
	err := resize(fmt.Sprint("nr_blocks=", disk.Blocks-disk.Bfree))
	if errors.Is(err, unix.EINVAL) { // it has grown since
		err = errMissed
	}
	return func() error { return resize(diskSize) }, err
}
