package localizer

import (
	"fmt"
	"testing"

	"github.com/bobbin-run/bobbin/api/source"
)

// runAll takes containers from their request to their release, with effects that succeed.
func runAll(b *testing.B, s *Service, containers, resources int) {
	var words []string
	for i := range resources {
		words = append(words, fmt.Sprint("r", i))
	}
	events := []Event{Measured{Dir: "/a", Total: 1 << 40, Free: 1 << 40}}
	for i := range containers {
		events = append(events, Localize{Assignment: assignmentOf(fmt.Sprint("c", i), "ann/j1", words...)})
	}
	for ; len(events) > 0; events = events[1:] {
		for _, output := range s.Step(epoch, events[0]) {
			switch o := output.(type) {
			case Fetch:
				content := Content{Digest: "sha256:" + o.Resource.Name, DiskBytes: 1}
				events = append(events, NeedRoom{Entry: o.Entry.ID, Total: 1}, Fetched{Entry: o.Entry.ID, Version: "1", Content: content})
			case Propose:
				events = append(events, Pinned{Pin: o.Pin})
			case Ready:
				containers--
				events = append(events, Release{Holder: o.Container})
			}
		}
	}
	if containers != 0 {
		b.Fatalf("%d containers were not served", containers)
	}
}

// BenchmarkScale has each shape at two sizes, to show how the cost grows.
func BenchmarkScale(b *testing.B) {
	config := Config{Dirs: []string{"/a"}, PublicSlots: 4, RunnerSlots: 4}
	for _, shape := range [][3]int{{100, 1, 0}, {1000, 1, 0}, {1, 100, 0}, {1, 1000, 0}, {1, 1, 1000}, {1, 1, 10_000}} {
		entries := make([]Entry, shape[2])
		for i := range entries {
			id := fmt.Sprint("e", i)
			entries[i] = Entry{Dir: "/a", ID: id, Scope: source.Scope{User: "ann"}, Content: Content{Digest: id, DiskBytes: 1}, Durable: true}
		}
		b.Run(fmt.Sprintf("containers=%d,resources=%d,entries=%d", shape[0], shape[1], shape[2]), func(b *testing.B) {
			for b.Loop() {
				runAll(b, New(config, entries), shape[0], shape[1])
			}
		})
	}
}
