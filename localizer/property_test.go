package localizer

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	// The command line may override these.
	_, _ = flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "300")
	os.Exit(m.Run())
}

func TestRandomWorkloads(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		config := Config{
			Dirs:        []string{"/a", "/b"}[:rapid.IntRange(1, 2).Draw(t, "dirs")],
			Size:        rapid.SampledFrom([]int64{0, 70, 150, 1000}).Draw(t, "size"),
			PublicSlots: 2, RunnerSlots: rapid.IntRange(1, 3).Draw(t, "slots"),
		}
		w := newWorld(t.Fatalf, config)
		for i := range rapid.IntRange(20, 300).Draw(t, "steps") {
			w.act(t, fmt.Sprint("c", i))
		}
		w.settle()
		w.checkNothingIsLeft()
		again := New(config, nil)
		for _, s := range w.log {
			// Equal protobuf messages may differ in their caches.
			if outputs := again.Step(s.now, s.event); !reflect.DeepEqual(outputs, s.outputs) && fmt.Sprint(outputs) != fmt.Sprint(s.outputs) {
				t.Fatalf("%+v gave %+v, and then %+v", s.event, s.outputs, outputs)
			}
		}
	})
}

func pick[T any](t *rapid.T, values ...T) T { return rapid.SampledFrom(values).Draw(t, "choice") }

func (w *world) act(t *rapid.T, name string) {
	sources := []string{"a", "b", "c", "d"}
	holders := slices.Concat(slices.Sorted(maps.Keys(w.held)), slices.Sorted(maps.Keys(w.waiting)), []string{"nobody"})
	entry := pick(t, append(slices.Sorted(maps.Keys(w.files)), "none")...)
	switch pick(t, "work", "work", "localize", "work", "work", "work", "release", "tick", "work", "change", "fault", "read", "other") {
	case "localize":
		var resources []string
		for range rapid.IntRange(0, 3).Draw(t, "resources") {
			s := pick(t, sources...)
			resources = append(resources, s+pick(t, "", ":public", ":app", ":credential")+pick(t, "", "", ":archive", ":"+s+"-0"))
		}
		w.localize(assignmentOf(name, pick(t, "ann/j1", "ann/j2", "bob/j3", "bob/"+name), resources...))
	case "release":
		w.release(pick(t, holders...))
	case "tick":
		w.tick()
	case "change":
		w.versions[pick(t, sources...)]++
	case "fault":
		w.faulty = true
	case "read":
		if w.step(Hold{Holder: name, Entries: []string{entry}}); w.service.Holds(name) {
			w.held[name] = []Entry{w.files[entry]}
		} else {
			w.release(name)
		}
	case "other":
		w.broken[pick(t, w.service.config.Dirs...)] = pick(t, false, false, true)
		w.step(pick[Event](t, Evict{Entry: entry}, Inspected{Entry: entry}, Reconnected{}))
	case "work":
		if len(w.pending) > 0 {
			w.advance(rapid.IntRange(0, len(w.pending)-1).Draw(t, "work"))
			w.faulty = false
		}
	}
}

// settle stops the faults, and lets every container run and end.
func (w *world) settle() {
	w.faulty = false
	clear(w.broken)
	w.tick()
	for i := 0; len(w.pending)+len(w.held) > 0; i++ {
		if i == 20_000 {
			w.fatalf("the work does not end")
		}
		if len(w.pending) > 0 {
			w.advance(0)
		} else {
			w.release(slices.Min(slices.Collect(maps.Keys(w.held))))
		}
	}
	if len(w.waiting) > 0 {
		w.fatalf("never answered: %v", w.waiting)
	}
}

func (w *world) checkNothingIsLeft() {
	s := w.service
	for _, job := range s.Jobs() {
		w.step(FinishJob{Job: job})
	}
	w.settle()
	if left := len(s.requests) + len(s.localizing) + len(s.active) + len(s.runners) + len(s.jobs) + len(s.finishing); left > 0 {
		w.fatalf("something is left in %+v", s)
	}
	for scope, t := range s.trackers {
		if scope.Job != "" || len(t.downloads) > 0 {
			w.fatalf("the tracker of %v is left with %v", scope, t.downloads)
		}
	}
	for _, d := range s.disks {
		if d.reserved != 0 || d.freeing != 0 || d.used != diskSize-w.free(d.dir) {
			w.fatalf("%+v has %d bytes free", d, w.free(d.dir))
		}
	}
	if s.idle.Len() != len(w.files) || s.excess() > 0 {
		w.fatalf("%d of %d entries can be evicted, and the cache is %d over its size", s.idle.Len(), len(w.files), s.excess())
	}
}
