// Package localizer is the core that gets resources onto a node: once, verified, and in the job's version.
//
// It owns the trackers, the file-status cache, the runners and the cache's space, and does no I/O.
// Nothing of it survives a crash but the entries' meta.json files, from which New rebuilds it.
package localizer

import (
	"container/list"
	"slices"
	"time"

	"github.com/bobbin-run/bobbin/api/source"
	"github.com/bobbin-run/bobbin/statemachine"
)

// Config sizes the service.
type Config struct {
	// Dirs are the cache directories. Each is used once it has been Measured.
	Dirs []string
	// Size bounds all of them together. Zero stands for half of their disks.
	Size int64
	// PublicSlots and RunnerSlots bound the public and the other downloads that move at once.
	PublicSlots, RunnerSlots int
	// PeerMinSize is the size from which a source takes part in peer transfer. Zero turns that off.
	PeerMinSize int64
}

// Service is the localization service of one node.
type Service struct {
	config  Config
	machine *statemachine.Machine[state, trigger, action]
	now     time.Time
	// clock orders requests, jobs and downloads, whatever the wall clock does.
	clock   int
	outputs []Output

	trackers map[source.Scope]*tracker
	// resources are the started downloads and the entries, by ID.
	resources map[string]*resource
	// active are the started downloads, oldest first.
	active []*resource
	// idle are the entries that no container has asked for, least recently used first.
	idle   list.List
	disks  []*disk
	lastID int64

	jobs      map[string]*job
	finishing []*job
	requests  map[string]*request
	// localizing are the requests that are not ready, oldest first.
	localizing []*request

	runners    []*runner
	lastRunner int

	counters counters
	upkeep
}

// New returns a service that starts with the entries found on disk. Of equal entries, the newest is kept.
func New(config Config, entries []Entry) *Service {
	s := &Service{
		config:    config,
		machine:   lifecycle.NewMachine(),
		trackers:  map[source.Scope]*tracker{},
		resources: map[string]*resource{},
		jobs:      map[string]*job{},
		requests:  map[string]*request{},
		upkeep:    upkeep{unsaved: map[string]*resource{}, changed: map[string]int64{}},
	}
	for _, dir := range config.Dirs {
		s.disks = append(s.disks, &disk{dir: dir, problem: "it has not been checked yet"})
	}
	slices.SortStableFunc(entries, func(a, b Entry) int { return a.LastUsed.Compare(b.LastUsed) })
	for _, entry := range entries {
		r := &resource{Entry: entry, state: localized, tracker: s.tracker(entry.Scope), disk: s.disk(entry.Dir)}
		s.index(r)
		s.makeIdle(r)
		if entry.Job != "" {
			s.job(entry.Job, entry.User)
		}
	}
	s.changed = map[string]int64{}
	return s
}

// Step handles one event.
func (s *Service) Step(now time.Time, e Event) []Output {
	s.now = now
	s.clock++
	switch e := e.(type) {
	case Localize:
		s.localize(e.Assignment)
	case Hold:
		s.holdExisting(e)
	case Launched:
		if q := s.requests[e.Holder]; q != nil {
			q.gang = ""
		}
	case Release:
		s.release(s.requests[e.Holder])
	case Pinned:
		s.confirm(e.Pin)
	case Reconnected:
		s.repeatProposals()
		s.repeatWants()
	case NeedSource:
		s.needSource(e)
	case Witnessed:
		s.witnessed(e)
	case Planned:
		s.planned(e.Plan)
	case FinishJob:
		s.finishJob(e.Job)
	case Evict:
		if r := s.resources[e.Entry]; r != nil && len(r.wants) == 0 {
			s.fire(r, evict)
		}
	case Heartbeat:
		s.heartbeat(e)
	case NeedRoom:
		s.needRoom(e)
	case Fetched:
		s.fetched(e)
		if !slices.ContainsFunc(s.localizing, (*request).queued) {
			s.advertise()
		}
	case Inspected:
		s.inspected(e)
	case Measured:
		s.measured(e)
	case Removed:
		s.disk(e.Dir).freeing -= e.Bytes
	case Flushed:
		s.flushed(e)
	case Tick:
		s.tick()
	case Stopping:
		s.saveEntries()
	}
	s.admit()
	s.assignRunners()
	for _, q := range s.localizing {
		if len(q.proposals) > 0 && !q.queued() {
			s.sendProposals(q)
		}
	}
	s.removeFinishedJobs()
	if s.withdrawn {
		s.advertise()
	}
	outputs := s.outputs
	s.outputs = nil
	return outputs
}

func (s *Service) emit(output Output) { s.outputs = append(s.outputs, output) }

func without[T comparable](values []T, value T) []T {
	if i := slices.Index(values, value); i >= 0 {
		return slices.Delete(values, i, i+1)
	}
	return values
}
