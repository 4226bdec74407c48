package localizer

import (
	"maps"
	"slices"
	"time"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

const (
	// flushDelay keeps the flush of a large entry from competing with the start of its tasks.
	flushDelay = 3 * time.Second
	// A flush writes out the downloads under way too, and stalls them. So it waits up to this long for their end.
	flushPatience = 30 * time.Second
	saveInterval  = time.Second
	// gone marks a key that the cache no longer serves.
	gone = -1
)

// upkeep is what is put off until the next tick, so that it costs a launch nothing.
type upkeep struct {
	// unsaved entries differ from their meta.json.
	unsaved map[string]*resource
	saved   time.Time
	// changed has the sizes of the keys that the manager has not heard of.
	changed map[string]int64
	// withdrawn makes them urgent: the manager would send nodes, this one too, to an entry that is gone.
	withdrawn bool
}

func (s *Service) tick() {
	s.watchTrickles()
	s.watchPlans()
	s.trim()
	for _, q := range s.localizing {
		s.sendProposals(q)
		if q.changed {
			q.changed = false
			s.emit(Progress{q.name, s.statuses(q)})
		}
	}
	for _, d := range s.disks {
		s.flush(d)
	}
	if s.now.Sub(s.saved) >= saveInterval {
		s.saveEntries()
	}
	s.advertise()
}

func (s *Service) saveEntries() {
	for _, id := range slices.Sorted(maps.Keys(s.unsaved)) {
		s.emit(Save{s.unsaved[id].snapshot()})
	}
	s.unsaved = map[string]*resource{}
	s.saved = s.now
}

func (s *Service) flush(d *disk) {
	d.unflushed = slices.DeleteFunc(d.unflushed, func(r *resource) bool { return r.state != localized })
	waited := s.now.Sub(d.unflushedSince)
	busy := slices.ContainsFunc(s.active, func(r *resource) bool { return r.disk == d && !r.sluggish() })
	if d.flushing || len(d.unflushed) == 0 || waited < flushDelay || busy && waited < flushPatience {
		return
	}
	flush := Flush{Dir: d.dir}
	for _, r := range d.unflushed {
		flush.Entries = append(flush.Entries, r.ID)
	}
	d.unflushed, d.flushing = nil, true
	s.emit(flush)
}

func (s *Service) flushed(e Flushed) {
	s.disk(e.Dir).flushing = false
	for _, id := range e.Entries {
		if r := s.resources[id]; r != nil && r.state == localized {
			r.Durable = true
			s.unsaved[id] = r
		}
	}
}

func (s *Service) advertise() {
	if len(s.changed) == 0 {
		return
	}
	change := &v1.CacheChange{}
	for _, key := range slices.Sorted(maps.Keys(s.changed)) {
		if bytes := s.changed[key]; bytes == gone {
			change.Removed = append(change.Removed, key)
		} else {
			change.Added = append(change.Added, &v1.Holding{Key: key, Bytes: bytes})
		}
	}
	s.changed = map[string]int64{} // a cleared map would keep its largest size
	s.withdrawn = false
	s.emit(Advertise{change})
}

func (r *resource) advertisedBytes() int64 {
	if r.disk.withheld {
		return gone
	}
	return r.SourceBytes
}

// readvertise follows a directory's breaking or mending.
func (s *Service) readvertise(d *disk) {
	for _, t := range s.trackers {
		for key, r := range t.entries {
			if r.disk == d {
				s.changed[key] = r.advertisedBytes()
			}
		}
	}
}

// Holdings lists every request that the cache can serve.
func (s *Service) Holdings() []*v1.Holding {
	bytes := map[string]int64{}
	for _, t := range s.trackers {
		for key, r := range t.entries {
			if !r.disk.withheld {
				bytes[key] = r.SourceBytes
			}
		}
	}
	var holdings []*v1.Holding
	for _, key := range slices.Sorted(maps.Keys(bytes)) {
		holdings = append(holdings, &v1.Holding{Key: key, Bytes: bytes[key]})
	}
	return holdings
}
