// Package nodemanager is the agent: it runs the cores of package route on a dispatcher, and performs their effects.
//
// Its directory holds the node's identity, the records of launched containers, and kept outputs.
// Containers outlive it, and the next agent adopts them.
package nodemanager

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/errgroup"

	"github.com/bobbin-run/bobbin/api/client"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/container"
	"github.com/bobbin-run/bobbin/container/containerd"
	"github.com/bobbin-run/bobbin/internal/store"
	"github.com/bobbin-run/bobbin/localizer"
	"github.com/bobbin-run/bobbin/localizer/fetch"
	"github.com/bobbin-run/bobbin/nodemanager/app"
	"github.com/bobbin-run/bobbin/nodemanager/link"
	"github.com/bobbin-run/bobbin/nodemanager/outputs"
	"github.com/bobbin-run/bobbin/nodemanager/route"
	"github.com/bobbin-run/bobbin/statemachine"
)

// tickInterval paces progress bars.
const tickInterval = 200 * time.Millisecond

// Config is an agent's settings.
type Config struct {
	Name, Rack, Dir string
	Labels          map[string]string
	// Capacity lacks the GPUs, which are the CDI devices of GPUKind.
	Capacity   *v1.Capacity
	GPUKind    string
	Membership *link.Membership
	Health     HealthScript
	// Listener takes the calls of other nodes, which dial Address.
	Listener net.Listener
	Address  string

	Localizer localizer.Config
	Policy    fetch.Policy
	// PublicUID fetches public resources.
	PublicUID uint32

	Runtime   containerd.Config
	KillGrace time.Duration
	// TaskDisk is the scratch space of a task that asks for none.
	TaskDisk int64
}

// effects is what every performer of effects is given.
type effects struct {
	// ctx ends when the agent stops. Containers are then left running.
	ctx  context.Context
	work *sync.WaitGroup
	post func(route.Event)
}

// persist repeats what must be done in the end, such as a cleanup while containerd restarts.
func persist(ctx context.Context, what string, try func() error) error {
	_, err := backoff.Retry(ctx, func() (struct{}, error) { return struct{}{}, try() },
		backoff.WithBackOff(link.Backoff()), backoff.WithMaxElapsedTime(0),
		backoff.WithNotify(func(err error, pause time.Duration) {
			if pause > time.Second {
				slog.Warn("cannot "+what+"; trying on", "cause", err)
			}
		}))
	return err
}

type agent struct {
	effects
	core       *route.Core
	dispatcher *statemachine.Dispatcher[route.Event, route.Output]
	link       *link.Link
	disks      *disks
	fetcher    *fetcher
	launcher   *launcher
	answerer   *answerer
	checks     *checks
}

// Run runs an agent until ctx ends or its state cannot be saved.
func Run(ctx context.Context, config Config) error {
	records, err := store.Open(filepath.Join(config.Dir, "state.db"))
	if err != nil {
		return err
	}
	defer records.Close()
	manager := config.Membership.Manager
	runtime, err := containerd.Connect(ctx, config.Runtime)
	if err != nil {
		return err
	}
	defer runtime.Close()
	self, err := identify(config, runtime)
	if err != nil {
		return err
	}
	if err := config.Membership.Establish(ctx, config.Name, self.hello.Instance); ctx.Err() != nil {
		return nil
	} else if err != nil {
		return err
	}

	// Effects outlive ctx for as long as it takes to save what is only in memory.
	effectsCtx, stopEffects := context.WithCancel(context.WithoutCancel(ctx))
	a := &agent{effects: effects{ctx: effectsCtx, work: &sync.WaitGroup{}}}
	defer a.work.Wait()
	defer stopEffects()
	a.dispatcher = statemachine.NewDispatcher(statemachine.Loop[route.Event, route.Output]{
		Step: func(now time.Time, e route.Event) []route.Output { return a.core.Step(now, e) },
		Tick: route.Tick{}, Interval: tickInterval, Commit: records.Commit, Perform: a.perform,
	})
	a.post = a.dispatcher.Post
	if err := a.wire(config, manager, runtime); err != nil {
		return err
	}
	if err := a.recover(config, self, records, runtime); err != nil {
		return err
	}
	a.answerer = &answerer{a.effects, manager.Agent, a.view(), runtime, a.disks}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.dispatcher.Run(effectsCtx) })
	group.Go(func() error { return servePeers(ctx, config.Listener, self.certificate, a.view(), a.disks.outputs) })
	group.Go(func() error { return serveDrivers(ctx, config.Dir, config.Membership.Where()) })
	a.checks.start()
	refused := make(chan struct{}, 1)
	a.link.Refused = refused
	a.work.Go(func() { a.link.Run(ctx) })
	a.work.Go(func() { config.Membership.Keep(ctx, self.hello.Instance, refused, func() { a.post(route.Expelled{}) }) })
	a.work.Go(a.disks.run)
	slog.Info("agent started", "node", config.Name, "address", config.Address)

	<-ctx.Done()
	_, _ = a.dispatcher.Ask(localizer.Stopping{}) // fails only if the dispatcher did, which Wait reports
	stopEffects()
	return group.Wait()
}

func (a *agent) wire(config Config, manager *client.Client, runtime *containerd.Runtime) error {
	registries, err := config.Policy.Transport()
	if err != nil {
		return err
	}
	kept := outputs.Store{Dir: filepath.Join(config.Dir, "outputs")}
	a.link = &link.Link{
		Manager:  manager.Agent,
		Opened:   func(session int) { a.post(route.Connected{Session: session}) },
		Received: func(message *v1.ManagerMessage) { a.post(message) },
	}
	a.disks = newDisks(a.effects, config.Localizer.Dirs, runtime, kept)
	workers := workers{config.Policy, config.PublicUID, config.Membership.Where(), manager.Agent, a.disks.stagings}
	a.fetcher = &fetcher{a.effects, workers, a.disks, images{runtime, registries}, map[int]*runner{}}
	a.checks = &checks{effects: a.effects, dir: config.Dir, runtime: runtime, script: config.Health}
	a.launcher = newLauncher(a.effects, config, runtime, workers, committer{runtime, manager, kept, config.TaskDisk}, a.checks.checkHost)
	return nil
}

// recover builds the core from the cache and the records, and removes what no record claims.
func (a *agent) recover(config Config, self identity, records *store.Store, runtime *containerd.Runtime) error {
	entries, err := a.disks.open()
	if err != nil {
		return err
	}
	applications, applicationsErr := store.All[v1.ApplicationRecord](records, app.RecordPrefix)
	containers, containersErr := store.All[v1.ContainerRecord](records, container.RecordPrefix)
	if err := errors.Join(applicationsErr, containersErr); err != nil {
		return err
	}
	a.core = route.New(self.hello, localizer.New(config.Localizer, entries), self.devices)
	a.post(route.Recover{Applications: applications, Containers: containers})
	a.disks.measureAll()

	claimed := map[string]bool{}
	for _, entry := range entries {
		claimed[entry.ID] = true
	}
	for _, record := range containers {
		claimed[record.Assignment.Attempt] = true
		for _, entry := range record.Entries {
			claimed[entry] = true
		}
	}
	return errors.Join(
		a.removeUnclaimed(claimed, runtime.List, runtime.Remove),
		a.removeUnclaimed(claimed, runtime.ListImages, runtime.RemoveImage),
	)
}

func (a *agent) removeUnclaimed(claimed map[string]bool, list func(context.Context) ([]string, error), remove func(context.Context, string) error) error {
	names, err := list(a.ctx)
	if err != nil {
		return fmt.Errorf("ask containerd what is left: %w", err)
	}
	for _, name := range names {
		if !claimed[name] {
			a.work.Go(func() { _ = persist(a.ctx, "remove "+name, func() error { return remove(a.ctx, name) }) })
		}
	}
	return nil
}

func (a *agent) perform(output route.Output) {
	switch o := output.(type) {
	case route.Greet:
		a.link.Greet(o.Session, o.Hello)
	case *v1.AgentMessage:
		a.link.Send(o)
	case *v1.Call:
		a.work.Go(func() { a.answerer.answer(o) })
	case localizer.Fetch, localizer.Room, localizer.Abort, localizer.CloseRunner:
		a.fetcher.perform(o)
	case localizer.Inspect, localizer.Save, localizer.Remove, localizer.RemoveJob, localizer.Flush:
		a.disks.perform(o)
	case container.Launch, container.Watch, container.Stop, container.Commit, container.Clean:
		a.launcher.perform(o)
	default:
		panic(fmt.Sprintf("nothing performs %T", o))
	}
}

func every(ctx context.Context, interval time.Duration, do func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			do()
		}
	}
}

// ContainersDir is where the agent of a directory keeps its containers.
func ContainersDir(agentDir string) string { return filepath.Join(agentDir, "containers") }
