// Package nodemanager is the agent: it runs the cores of package route on a dispatcher, and performs their effects.
//
// Its directory holds the node's identity, the records of launched containers, and kept outputs.
// Containers outlive it, and the next agent adopts them.
package nodemanager

import (
	"context"
	"crypto/rand"
	"crypto/tls"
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
	"github.com/bobbin-run/bobbin/internal/atomicfile"
	"github.com/bobbin-run/bobbin/internal/pki"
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
	Capacity        *v1.Capacity
	Manager         client.Config
	// Listener takes the calls of other nodes, which dial Address.
	Listener net.Listener
	Address  string

	Localizer localizer.Config
	Policy    fetch.Policy
	// PublicUID fetches public resources.
	PublicUID uint32

	Runtime   containerd.Config
	KillGrace time.Duration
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
}

// Run runs an agent until ctx ends or its state cannot be saved.
func Run(ctx context.Context, config Config) error {
	records, err := store.Open(filepath.Join(config.Dir, "state.db"))
	if err != nil {
		return err
	}
	defer records.Close()
	manager, err := client.New(config.Manager)
	if err != nil {
		return err
	}
	runtime, err := containerd.Connect(ctx, config.Runtime)
	if err != nil {
		return err
	}
	defer runtime.Close()
	identity, certificate, err := identify(config)
	if err != nil {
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
	if err := a.recover(config, identity, records, runtime); err != nil {
		return err
	}
	a.answerer = &answerer{a.effects, manager.Agent, a.view(), runtime, a.disks}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.dispatcher.Run(effectsCtx) })
	group.Go(func() error { return servePeers(ctx, config.Listener, certificate, a.view(), a.disks.outputs) })
	group.Go(func() error { return serveDrivers(ctx, config.Dir, config.Manager) })
	a.work.Go(func() { a.link.Run(ctx) })
	a.work.Go(func() { a.watchRuntime(runtime) })
	a.work.Go(a.disks.run)
	slog.Info("agent started", "node", config.Name, "address", config.Address)

	<-ctx.Done()
	_, _ = a.dispatcher.Ask(localizer.Stopping{}) // fails only if the dispatcher did, which Wait reports
	stopEffects()
	return group.Wait()
}

func identify(config Config) (*v1.Hello, tls.Certificate, error) {
	certificate, err := pki.SelfSigned(filepath.Join(config.Dir, "node.pem"), config.Name)
	if err != nil {
		return nil, certificate, err
	}
	instance, err := atomicfile.ReadOrCreate(filepath.Join(config.Dir, "instance"), func() ([]byte, error) { return []byte(rand.Text()), nil })
	return &v1.Hello{
		Protocol: v1.Protocol, Name: config.Name, Instance: string(instance), Capacity: config.Capacity, Rack: config.Rack,
		Peer: &v1.Peer{Node: config.Name, Address: config.Address, CertificateSha256: client.Fingerprint(certificate.Certificate[0])},
	}, certificate, err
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
	workers := workers{config.Policy, config.PublicUID, config.Manager, manager.Agent, a.disks.stagings}
	a.fetcher = &fetcher{a.effects, workers, a.disks, images{runtime, registries}, map[int]*runner{}}
	a.launcher = newLauncher(a.effects, config, runtime, workers, committer{runtime, manager, kept})
	return nil
}

// recover builds the core from the cache and the records, and removes what no record claims.
func (a *agent) recover(config Config, identity *v1.Hello, records *store.Store, runtime *containerd.Runtime) error {
	entries, err := a.disks.open()
	if err != nil {
		return err
	}
	applications, applicationsErr := store.All[v1.ApplicationRecord](records, app.RecordPrefix)
	containers, containersErr := store.All[v1.ContainerRecord](records, container.RecordPrefix)
	if err := errors.Join(applicationsErr, containersErr); err != nil {
		return err
	}
	a.core = route.New(identity, localizer.New(config.Localizer, entries))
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

func (a *agent) watchRuntime(runtime *containerd.Runtime) {
	const interval, patience = 2 * time.Second, 10 * time.Second
	every(a.ctx, interval, func() {
		ctx, cancel := context.WithTimeout(a.ctx, patience)
		defer cancel()
		var checked route.RuntimeChecked
		if err := runtime.Check(ctx); err != nil {
			checked.Problem = fmt.Sprintf("containerd does not answer: %v", err)
		}
		a.post(checked)
	})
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
