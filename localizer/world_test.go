package localizer

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

const diskSize = 200

// world is all that surrounds a service: sources, workers, disks and the manager. It checks each output.
// The digest of a source's content is NAME-VERSION, and versions count up from 0.
type world struct {
	fatalf  func(format string, args ...any)
	service *Service
	now     time.Time
	log     []step
	// pending is the work under way, which may go on in any order.
	pending []func()
	// faulty makes the next piece of work go wrong.
	faulty bool

	versions map[string]int
	// born has the sources' versions when each job first came.
	born    map[string]map[string]int
	pins    map[[2]string]*v1.Pin
	broken  map[string]bool
	workers map[int]*fakeWorker
	files   map[string]Entry
	waiting map[string]*v1.Assignment
	held    map[string][]Entry
}

type step struct {
	now     time.Time
	event   Event
	outputs []Output
}

type fakeWorker struct {
	Fetch
	version          int
	asked, written   int64
	aborted, blocked bool
}

func newWorld(fatalf func(string, ...any), config Config) *world {
	w := &world{
		fatalf: fatalf, service: New(config, nil), now: epoch,
		versions: map[string]int{}, born: map[string]map[string]int{}, pins: map[[2]string]*v1.Pin{},
		broken: map[string]bool{}, workers: map[int]*fakeWorker{}, files: map[string]Entry{},
		waiting: map[string]*v1.Assignment{}, held: map[string][]Entry{},
	}
	w.tick()
	return w
}

func (w *world) step(e Event) {
	w.now = w.now.Add(time.Millisecond)
	outputs := w.service.Step(w.now, e)
	w.log = append(w.log, step{w.now, e, outputs})
	for _, output := range outputs {
		w.perform(output)
	}
	w.checkAccounts()
}

func (w *world) later(work func()) { w.pending = append(w.pending, work) }

func (w *world) advance(i int) {
	work := w.pending[i]
	w.pending = slices.Delete(w.pending, i, i+1)
	work()
}

func (w *world) tick() {
	for _, dir := range w.service.config.Dirs {
		w.measure(dir)
	}
	w.now = w.now.Add(time.Second)
	w.step(Tick{})
}

func (w *world) free(dir string) int64 {
	free := int64(diskSize)
	for _, entry := range w.files {
		if entry.Dir == dir {
			free -= entry.DiskBytes
		}
	}
	for _, k := range w.workers {
		if k.Entry.Dir == dir {
			free -= k.written
		}
	}
	return free
}

func (w *world) measure(dir string) {
	if w.broken[dir] {
		w.step(Measured{Dir: dir, Problem: "input/output error"})
	} else {
		w.step(Measured{Dir: dir, Total: diskSize, Free: w.free(dir)})
	}
}

func (w *world) localize(a *v1.Assignment) {
	if w.born[a.Job] == nil {
		w.born[a.Job] = maps.Clone(w.versions)
	}
	w.waiting[a.Attempt] = a
	w.step(Localize{Assignment: a})
}

func (w *world) release(holder string) {
	delete(w.waiting, holder)
	delete(w.held, holder)
	w.step(Release{Holder: holder})
}

func (w *world) perform(output Output) {
	switch o := output.(type) {
	case Fetch:
		w.startWorker(o)
	case Room:
		k := w.workers[o.Runner]
		k.blocked = false
		w.later(func() { w.write(k, o.Refusal) })
	case Abort:
		k := w.workers[o.Runner]
		if k.aborted = true; k.blocked {
			w.later(func() { w.write(k, failure.New(v1.Failure_ABORTED, "aborted")) })
		}
	case Inspect:
		w.later(func() { w.step(Inspected{Entry: o.Entry.ID, Intact: !w.faulty}) })
	case Remove:
		w.checkUnheld(func(e Entry) bool { return e.ID == o.Entry.ID })
		w.later(func() {
			delete(w.files, o.Entry.ID)
			w.measure(o.Entry.Dir)
			w.step(Removed{Dir: o.Entry.Dir, Bytes: o.Entry.DiskBytes})
		})
	case RemoveJob:
		w.checkUnheld(func(e Entry) bool { return e.Job == o.Scope.Job })
	case Flush:
		w.later(func() { w.step(Flushed{Dir: o.Dir, Entries: o.Entries}) })
	case Propose:
		w.later(func() { w.answerProposal(o.Pin) })
	case Ready:
		w.checkReady(o)
	case Failed:
		w.answered(o.Container)
	}
}

func digestOf(name string, version int) string { return fmt.Sprint("sha256:", name, "-", version) }

func parseDigest(digest string) (name string, version int) {
	name, number, _ := strings.Cut(strings.TrimPrefix(digest, "sha256:"), "-")
	version, _ = strconv.Atoi(number)
	return name, version
}

// answerProposal, when faulty, lets another node be first with a newer version.
func (w *world) answerProposal(pin *v1.Pin) {
	key := [2]string{pin.Job, pin.SourceKey}
	if w.pins[key] == nil {
		name, version := parseDigest(pin.Digest)
		if w.faulty {
			w.versions[name]++
			version = w.versions[name]
		}
		w.pins[key] = &v1.Pin{Job: pin.Job, SourceKey: pin.SourceKey, Digest: digestOf(name, version), Version: strconv.Itoa(version)}
	}
	w.step(Pinned{Pin: w.pins[key]})
}

func wantedDigest(f Fetch) string { return source.Digest(f.Resource) + f.Pin.GetDigest() }

func (w *world) startWorker(f Fetch) {
	for runner, other := range w.workers {
		same := other.Entry.Scope == f.Entry.Scope && other.Entry.Form == f.Entry.Form &&
			wantedDigest(other.Fetch) == wantedDigest(f) && source.OriginKey(other.Resource) == source.OriginKey(f.Resource)
		if runner == f.Runner || same && !other.aborted && !w.leftATrickle(f) && !w.leftATrickle(other.Fetch) {
			w.fatalf("%s is fetched beside %s", f.Entry.ID, other.Entry.ID)
		}
	}
	k := &fakeWorker{Fetch: f, version: w.versions[f.Resource.Name]}
	if digest := wantedDigest(f); digest != "" {
		_, k.version = parseDigest(digest)
	}
	w.workers[f.Runner] = k
	w.later(func() {
		if version := strconv.Itoa(k.version); f.Known == version {
			w.end(k, Fetched{Unchanged: true, Version: version})
		} else {
			w.write(k, nil)
		}
	})
}

func (w *world) leftATrickle(f Fetch) bool { return w.service.resources[f.Entry.ID].leader.alone }

// write uses up a worker's grant. The source "a" has 20 bytes, "b" 40, and so on, and is granted 50 at a time.
func (w *world) write(k *fakeWorker, refusal *v1.Failure) {
	size := 20 * int64(k.Resource.Name[0]-'a'+1)
	if refusal == nil && (w.faulty || w.broken[k.Entry.Dir] || k.aborted && k.asked < size) {
		refusal = failure.New(v1.Failure_SOURCE_UNAVAILABLE, "it broke off")
	}
	if refusal != nil {
		w.end(k, Fetched{Failure: refusal})
		return
	}
	if k.written = k.asked; w.free(k.Entry.Dir) < 0 {
		w.fatalf("%s was granted room that the disk does not have", k.Entry.ID)
	}
	if k.written == size {
		k.Entry.Content = Content{Digest: digestOf(k.Resource.Name, k.version), DiskBytes: size}
		w.files[k.Entry.ID] = k.Entry
		w.end(k, Fetched{Version: strconv.Itoa(k.version), Content: k.Entry.Content})
		return
	}
	w.measure(k.Entry.Dir)
	if k.aborted {
		w.write(k, nil)
		return
	}
	k.asked, k.blocked = min(size, k.asked+50), true
	w.step(NeedRoom{Entry: k.Entry.ID, Total: k.asked})
}

func (w *world) end(k *fakeWorker, e Fetched) {
	if e.Entry = k.Entry.ID; e.Failure != nil {
		k.written = 0
		w.measure(k.Entry.Dir)
	}
	delete(w.workers, k.Runner)
	w.step(e)
}

func (w *world) answered(container string) *v1.Assignment {
	a := w.waiting[container]
	if a == nil {
		w.fatalf("%s is answered, but does not wait", container)
	}
	delete(w.waiting, container)
	return a
}

func (w *world) checkReady(ready Ready) {
	a := w.answered(ready.Container)
	w.held[a.Attempt] = ready.Entries
	for i, r := range a.Resources {
		entry, digest := ready.Entries[i], source.Digest(r)
		if digest == "" {
			digest = w.pins[[2]string{a.Job, source.OriginKey(r)}].GetDigest()
			if _, version := parseDigest(entry.Digest); version < w.born[a.Job][r.Name] {
				w.fatalf("%s gets %s, which is older than its job", a.Attempt, entry.Digest)
			}
		}
		stored := w.files[entry.ID]
		if stored.Digest != digest || stored.Scope != source.ScopeOf(r, a.User.Name, a.Job) || stored.Form != source.FormOf(r) {
			w.fatalf("%s wants %v in version %q, and gets %+v", a.Attempt, r, digest, stored)
		}
	}
}

func (w *world) checkUnheld(removed func(Entry) bool) {
	for holder, entries := range w.held {
		if slices.ContainsFunc(entries, removed) {
			w.fatalf("an entry of %s is removed", holder)
		}
	}
}

func (w *world) checkAccounts() {
	for _, d := range w.service.disks {
		var stored, granted, unmeasured int64
		for _, r := range w.service.resources {
			if r.disk == d && r.download == nil {
				stored += r.DiskBytes
			} else if r.disk == d {
				granted, unmeasured = granted+r.granted, unmeasured+r.unmeasured
			}
		}
		if d.used != stored || d.reserved != granted || d.unmeasured != unmeasured || d.freeing < 0 {
			w.fatalf("%+v has %d bytes stored, %d granted and %d unmeasured", d, stored, granted, unmeasured)
		}
	}
}
