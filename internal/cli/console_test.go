package cli

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func collect(out *strings.Builder) *interleaver {
	return newInterleaver(func(data []byte) error {
		out.Write(data)
		return nil
	}, func(attempt string) string { return attempt + ":" })
}

func TestInterleavingKeepsEveryLineWhole(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var out strings.Builder
		v := collect(&out)
		written := map[string]string{}
		for range rapid.IntRange(0, 30).Draw(t, "chunks") {
			attempt, data := rapid.SampledFrom([]string{"0", "1", "2"}).Draw(t, "attempt"), rapid.StringMatching(`[ab\n]{0,6}`).Draw(t, "data")
			written[attempt] += data
			_ = v.add(attempt, []byte(data), false)
		}
		_ = v.flush()
		got := map[string]string{}
		for line := range strings.Lines(out.String()) {
			got[line[:1]] += line[2:]
		}
		for attempt, want := range written {
			if want != "" && !strings.HasSuffix(want, "\n") {
				want += "\n"
			}
			if got[attempt] != want {
				t.Fatalf("attempt %s wrote %q, and %q came out", attempt, want, got[attempt])
			}
		}
	})
}

func TestEndlessLineIsNotHeld(t *testing.T) {
	var out strings.Builder
	v := collect(&out)
	v.limit = 4
	for _, step := range []string{"aaaa", "aaaa", "aa", "aa\nx", "bb\n", "aaaaa", "bb\n", "aaaaaa", "ac"} {
		_ = v.add(step[:1], []byte(step[1:]), false)
		if v.held > v.limit {
			t.Fatalf("holding %d bytes", v.held)
		}
	}
	_ = v.flush()
	// A long line is broken only when another task has one to write.
	if want := "a:aaaaaaaa\nb:b\na:xaaaa\nb:b\na:aaaaac\n"; out.String() != want {
		t.Errorf("got %q; want %q", &out, want)
	}
}

// render returns what a terminal shows for text whose only escapes are the console's.
func render(text string) string {
	parts := strings.Split(text, "\r\x1b[")
	shown := parts[0]
	for _, part := range parts[1:] {
		var up int
		_, _ = fmt.Sscanf(part, "%dA", &up)
		lines := strings.SplitAfter(shown, "\n")
		_, rest, _ := strings.Cut(part, "\x1b[J")
		shown = strings.Join(lines[:len(lines)-1-up], "") + rest
	}
	return shown
}

func localizing(index int, node string, state v1.ResourceStatus_State, bytes int64) *v1.Attempt {
	return &v1.Attempt{Id: attemptID(index), Node: node, State: v1.Attempt_LOCALIZING,
		Resources: []*v1.ResourceStatus{{Name: "env", State: state, Bytes: bytes, TotalBytes: 4096}}}
}

func onTerminal(t *testing.T, story func(c *console, p *progress, shown func() string)) {
	synctest.Test(t, func(*testing.T) {
		var tty screen
		c := &console{stdout: &tty, stderr: &tty, stdoutShown: true, size: func() (int, int, error) { return 80, 24, nil }}
		p := newProgress(c)
		defer p.close()
		story(c, p, func() string {
			time.Sleep(time.Second)
			return render(tty.String())
		})
	})
}

func TestBarsGiveWayToOutput(t *testing.T) {
	onTerminal(t, func(c *console, p *progress, shown func() string) {
		const bar = "env on a  [======>---------------------] 1 KiB of 4 KiB\n"
		expect := func(want string) {
			t.Helper()
			if got := shown(); got != want {
				t.Errorf("the screen shows\n%s\nwant\n%s", got, want)
			}
		}
		p.update([]*v1.Attempt{localizing(0, "a", v1.ResourceStatus_WAITING, 0), localizing(1, "a", v1.ResourceStatus_DOWNLOADING, 1024)})
		expect(bar)
		_ = c.write(stdout, []byte("half"))
		p.update([]*v1.Attempt{localizing(2, "b", v1.ResourceStatus_HIT, 0), localizing(3, "b", v1.ResourceStatus_HIT, 0)})
		expect("half")
		_ = c.write(stdout, []byte(" a line\n"))
		expect("half a line\nenv on b: cache hit\n" + bar)
		p.update([]*v1.Attempt{localizing(4, "a", v1.ResourceStatus_HIT, 0), localizing(1, "a", v1.ResourceStatus_FETCHED, 4096)})
		expect("half a line\nenv on b: cache hit\nenv on a: fetched 4 KiB\n")
	})
}

func TestBarsAreBoundedAndLeaveNothing(t *testing.T) {
	onTerminal(t, func(_ *console, p *progress, shown func() string) {
		var attempts []*v1.Attempt
		for i := range 100 {
			attempts = append(attempts, localizing(i, fmt.Sprint(i), v1.ResourceStatus_DOWNLOADING, 1))
		}
		p.update(attempts)
		if got := shown(); strings.Count(got, "\n") != maxBars {
			t.Errorf("the screen shows\n%s", got)
		}
		attempts[0].State = v1.Attempt_FAILED
		for _, attempt := range attempts[2:] {
			attempt.Resources[0].State = v1.ResourceStatus_FETCHED
		}
		p.update(slices.Clone(attempts))
		if got := shown(); strings.Count(got, "[") != 1 {
			t.Errorf("the screen shows\n%s", got)
		}
		p.close()
		if got := shown(); strings.Count(got, "\n") != maxResults+1 || strings.Contains(got, "[") {
			t.Errorf("the screen shows\n%s", got)
		}
	})
}

func TestNoProgressWithoutATerminalOrAfterAPipe(t *testing.T) {
	hit := []*v1.Attempt{localizing(0, "a", v1.ResourceStatus_HIT, 0), localizing(1, "b", v1.ResourceStatus_DOWNLOADING, 1)}
	var file screen
	newProgress(newConsole(&file, &file)).update(hit)
	if file.String() != "" {
		t.Errorf("a file got %q", &file)
	}
	onTerminal(t, func(c *console, p *progress, shown func() string) {
		c.stdoutShown, c.stdoutPiped = false, true
		_ = c.write(stdout, []byte("piped\n"))
		if p.update(hit); shown() != "piped\n" {
			t.Errorf("the screen shows %q", shown())
		}
	})
}
