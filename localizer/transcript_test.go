package localizer

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

var epoch = time.Date(2027, 1, 2, 15, 30, 0, 0, time.UTC)

// resourceOf reads NAME[:OPTION...]. An option is public, app, archive, image, credential, or a digest such as v1.
func resourceOf(word string) *v1.Resource {
	parts := strings.Split(word, ":")
	r := &v1.Resource{Name: parts[0], Source: "https://example.org/" + parts[0], Type: v1.Resource_FILE, Visibility: v1.Resource_PRIVATE}
	for _, option := range parts[1:] {
		switch option {
		case "public":
			r.Visibility = v1.Resource_PUBLIC
		case "app":
			r.Visibility = v1.Resource_APPLICATION
		case "archive":
			r.Type = v1.Resource_ARCHIVE
		case "image":
			r.Type, r.Source = v1.Resource_IMAGE, "docker://example.org/"+r.Name
		case "credential":
			r.Credential = "key"
		default:
			r.Sha256 = option
		}
	}
	return r
}

// assignmentOf takes the job as USER/JOB.
func assignmentOf(container, job string, resources ...string) *v1.Assignment {
	user, job, _ := strings.Cut(job, "/")
	a := &v1.Assignment{Attempt: container, Job: job, User: &v1.User{Name: user}}
	for _, word := range resources {
		a.Resources = append(a.Resources, resourceOf(word))
	}
	return a
}

// story plays one file of testdata. The second download of "env" is called env.2 there.
type story struct {
	*Service
	now     time.Time
	ids     map[string]string
	names   map[string]string
	counts  map[string]int
	fetches map[int]string
	sources map[string]string
}

// TestTranscripts is regenerated with -rewrite.
func TestTranscripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		s := &story{
			now: epoch, ids: map[string]string{}, names: map[string]string{},
			counts: map[string]int{}, fetches: map[int]string{}, sources: map[string]string{},
		}
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			c := command{options: map[string]string{}}
			for _, arg := range d.CmdArgs {
				if len(arg.Vals) == 0 {
					c.words = append(c.words, arg.Key)
				} else {
					c.options[arg.Key] = arg.Vals[0]
				}
			}
			return strings.Join(s.play(t, d.Cmd, c), "\n")
		})
	})
}

type command struct {
	words   []string
	options map[string]string
}

func (c command) number(key string, otherwise int64) int64 {
	if n, err := strconv.ParseInt(c.options[key], 10, 64); err == nil {
		return n
	}
	return otherwise
}

func (s *story) play(t *testing.T, verb string, c command) (lines []string) {
	switch verb {
	case "node":
		s.start(Config{Dirs: c.words, Size: c.number("size", 0), PublicSlots: 2, RunnerSlots: 2}, nil)
	case "restart":
		var entries []Entry
		for _, listed := range s.Entries() {
			entries = append(entries, listed.Entry)
		}
		s.start(s.config, entries)
	case "ls":
		for _, e := range s.Entries() {
			lines = append(lines, fmt.Sprintf("%s holders=%v", strings.Replace(e.Path(), e.ID, s.names[e.ID], 1), e.Holders))
		}
		slices.Sort(lines)
	default:
		s.now = s.now.Add(time.Millisecond)
		e := s.event(t, verb, c)
		for _, output := range s.Step(s.now, e) {
			if line := s.describe(output, slices.Contains(c.words, "upkeep")); line != "" {
				lines = append(lines, line)
			}
		}
	}
	return lines
}

func (s *story) start(config Config, entries []Entry) {
	s.Service = New(config, entries)
	for _, dir := range config.Dirs {
		s.Step(s.now, Measured{Dir: dir, Total: 1000, Free: 1000})
	}
}

func (s *story) event(t *testing.T, verb string, c command) Event {
	w := append(slices.Clone(c.words), "", "")
	entry := s.ids[w[0]]
	switch verb {
	case "localize":
		a := assignmentOf(w[0], w[1], c.words[2:]...)
		for _, r := range a.Resources {
			s.sources[source.OriginKey(r)] = r.Name
		}
		a.Gated = c.options["gang"] != ""
		return Localize{Assignment: a}
	case "launched":
		return Launched{Holder: w[0]}
	case "release":
		return Release{Holder: w[0]}
	case "hold":
		return Hold{Holder: w[0], Entries: []string{s.ids[w[1]]}}
	case "pin":
		return Pinned{Pin: &v1.Pin{Job: w[0], SourceKey: source.OriginKey(resourceOf(w[1])), Digest: "sha256:" + w[2], Version: w[2]}}
	case "reconnect":
		return Reconnected{}
	case "finish":
		return FinishJob{Job: w[0]}
	case "evict":
		return Evict{Entry: entry}
	case "tick":
		s.now = s.now.Add(time.Duration(c.number("seconds", 0)) * time.Second)
		return Tick{}
	case "heartbeat":
		return Heartbeat{Entry: entry, Bytes: c.number("bytes", 0), BackingOff: w[1] == "backing-off"}
	case "need":
		return NeedRoom{Entry: entry, Total: c.number("bytes", 0)}
	case "fetched":
		content := Content{Digest: "sha256:" + w[1], DiskBytes: c.number("bytes", 10), Stamp: "whole"}
		return Fetched{Entry: entry, Content: content, Version: map[bool]string{true: w[1]}[w[2] != "unversioned"]}
	case "unchanged":
		return Fetched{Entry: entry, Unchanged: true, Version: w[1]}
	case "failed":
		return Fetched{Entry: entry, Failure: failure.New(v1.Failure_SOURCE_UNAVAILABLE, "%s", strings.Join(c.words[1:], " "))}
	case "intact", "damaged":
		return Inspected{Entry: entry, Intact: verb == "intact"}
	case "disk":
		return Measured{Dir: w[0], Total: c.number("total", 1000), Free: c.number("free", 0), Problem: c.options["problem"]}
	case "removed":
		return Removed{Dir: w[0], Bytes: c.number("bytes", 10)}
	case "flushed":
		return Flushed{Dir: w[0], Entries: []string{s.ids[w[1]]}}
	}
	t.Fatalf("unknown command %q", verb)
	return nil
}

func (s *story) describe(output Output, upkeep bool) string {
	switch o := output.(type) {
	case Fetch:
		return s.describeFetch(o)
	case Ready:
		line := o.Container + ": ready"
		for i, entry := range o.Entries {
			line += fmt.Sprintf(" %s=%s", s.names[entry.ID], o.Resources[i].State)
		}
		return line
	case Failed:
		return o.Container + ": failed: " + o.Failure.Message
	case Progress:
		line := o.Container + ":"
		for _, r := range o.Resources {
			line += strings.TrimRight(fmt.Sprintf(" %s=%s %s", r.Name, r.State, r.Note), " ")
		}
		return line
	case Propose:
		return fmt.Sprintf("propose %s %s %s", o.Pin.Job, s.sources[o.Pin.SourceKey], o.Pin.Version)
	case Abort:
		return "abort " + s.fetches[o.Runner]
	case CloseRunner:
		return fmt.Sprint("close runner ", o.Runner)
	case Room:
		return s.fetches[o.Runner] + ": " + cmp.Or(o.Refusal.GetMessage(), "go on")
	case Inspect:
		return "inspect " + s.names[o.Entry.ID]
	case Remove:
		return "remove " + s.names[o.Entry.ID]
	case RemoveJob:
		return "remove job " + o.Scope.Job
	}
	if !upkeep {
		return ""
	}
	switch o := output.(type) {
	case Save:
		return fmt.Sprintf("save %s hits=%d durable=%t stamp=%q", s.names[o.Entry.ID], o.Entry.Hits, o.Entry.Durable, o.Entry.Stamp)
	case Flush:
		return fmt.Sprintf("flush %s entries=%d", o.Dir, len(o.Entries))
	case Advertise:
		return fmt.Sprintf("advertise added=%d removed=%d", len(o.Change.Added), len(o.Change.Removed))
	}
	return fmt.Sprintf("%T", output)
}

func (s *story) describeFetch(f Fetch) string {
	s.counts[f.Resource.Name]++
	name := fmt.Sprint(f.Resource.Name, ".", s.counts[f.Resource.Name])
	s.ids[name], s.names[f.Entry.ID], s.fetches[f.Runner] = f.Entry.ID, name, name
	line := fmt.Sprintf("fetch %s for %s runner=%d", name, f.Assignment.Attempt, f.Runner)
	if len(s.config.Dirs) > 1 {
		line += " dir=" + f.Entry.Dir
	}
	if f.Known != "" {
		line += " known=" + f.Known
	}
	if f.Pin != nil {
		line += " pin=" + f.Pin.Version
	}
	return line
}
