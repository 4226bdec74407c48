package outputs

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/id"
	"github.com/bobbin-run/bobbin/api/tree"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

var attempt, _ = id.ParseAttempt("attempt_202701021530_0009_m_000007_0")

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// made returns an output of these files.
func made(t *testing.T, files ...string) Out {
	out := Out{filepath.Join(t.TempDir(), "out"), 1 << 20}
	for _, name := range files {
		path := filepath.Join(out.Path, name)
		check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(name), 0o644)))
	}
	return out
}

func keep(t *testing.T, out Out, partitions int32) (s Store, output *v1.Output) {
	t.Helper()
	s = Store{t.TempDir()}
	// An agent that restarts does it again.
	for range 2 {
		var err error
		output, err = s.Keep(attempt, out, partitions)
		check(t, err)
	}
	return s, output
}

func refusal(t *testing.T, out Out, partitions int32) string {
	_, err := Store{t.TempDir()}.Keep(attempt, out, partitions)
	if f := failure.From(err, v1.Failure_NODE_FAULT); f.GetReason() == v1.Failure_BAD_OUTPUT {
		return f.Message
	}
	t.Errorf("got %v, want a bad output", err)
	return ""
}

func packed(t *testing.T, s Store, partition *int32) string {
	var stream bytes.Buffer
	check(t, errors.Join(s.Copy(&stream, attempt, partition), tree.NewWriter(&stream).Close()))
	var names []string
	for r := tar.NewReader(&stream); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(names, " ")
		}
		check(t, err)
		names = append(names, strings.TrimSuffix(header.Name, "/")+header.Linkname)
	}
}

func TestReadersGetTheirPartition(t *testing.T) {
	out := made(t, "0", "00001.parquet")
	// A reader that gets only one name of a file still gets its bytes.
	check(t, errors.Join(os.Mkdir(out.Path+"/1", 0o755), os.Link(out.Path+"/0", out.Path+"/1/a")))
	s, _ := keep(t, out, 3)
	for want, partition := range map[string]*int32{
		"7 7/0 7/00001.parquet 7/1 7/1/a": nil,
		"7 7/0":                           new(int32(0)),
		"7 7/00001.parquet 7/1 7/1/a":     new(int32(1)),
		"7":                               new(int32(2)),
	} {
		if got := packed(t, s, partition); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestNamesThatAreNoPartition(t *testing.T) {
	for _, name := range []string{"3", "-1", "+1", "part-0", ".0", "4294967296"} {
		if got := refusal(t, made(t, name), 3); !strings.Contains(got, "name it 0 to 2") {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestLinksAreNeverFollowed(t *testing.T) {
	private, out := made(t, "secret"), made(t)
	check(t, os.Symlink(private.Path, out.Path))
	if got := refusal(t, out, 0); !strings.Contains(got, "no longer a directory") {
		t.Errorf("got %q", got)
	}
	out = made(t, "a")
	check(t, os.Symlink(private.Path, out.Path+"/link"))
	if s, _ := keep(t, out, 0); packed(t, s, nil) != "7 7/a 7/link"+private.Path {
		t.Errorf("got %q", packed(t, s, nil))
	}
}

func TestHolesCannotMakeAnOutputEndless(t *testing.T) {
	out := made(t, "a")
	check(t, os.Truncate(out.Path+"/a", 1<<40))
	if got := refusal(t, out, 0); !strings.Contains(got, "raise disk") {
		t.Errorf("got %q", got)
	}
	if _, err := out.Pack(io.Discard); err == nil || !strings.Contains(err.Error(), "raise disk") {
		t.Errorf("got %v", err)
	}
}

func TestAFailedRepeatLeavesTheKeptOutput(t *testing.T) {
	out := made(t, "a")
	s, _ := keep(t, out, 0)
	out.Limit = 1
	if _, err := s.Keep(attempt, out, 0); err == nil {
		t.Fatal("the repeat was meant to fail")
	}
	if got := packed(t, s, nil); got != "7 7/a" {
		t.Errorf("got %q", got)
	}
}

func TestEqualOutputsHaveEqualDigests(t *testing.T) {
	_, first := keep(t, made(t, "a", "b/\xff"), 0)
	_, second := keep(t, made(t, "b/\xff", "a"), 0)
	s, empty := keep(t, made(t), 0)
	if !proto.Equal(first, second) || first.Digest == empty.Digest {
		t.Errorf("%v does not follow the content", first)
	}
	if got := packed(t, s, nil); got != "7" {
		t.Errorf("an empty output is %q", got)
	}
}

func TestDamageIsFoundOnReading(t *testing.T) {
	for name, damage := range map[string]func(s Store, content string) error{
		"zeroed":   func(_ Store, content string) error { return os.WriteFile(content, make([]byte, 4096), 0o644) },
		"cut":      func(_ Store, content string) error { return os.Truncate(content, 512) },
		"deleted":  func(_ Store, content string) error { return os.Remove(content) },
		"manifest": func(s Store, _ string) error { return os.Truncate(s.path(attempt)+manifestSuffix, 3) },
		"job over": func(s Store, _ string) error { return s.RemoveJob(attempt.Task.Job.String()) },
	} {
		s, _ := keep(t, made(t, "a"), 0)
		check(t, damage(s, s.path(attempt)+contentSuffix))
		if s.Copy(io.Discard, attempt, nil) == nil {
			t.Errorf("%s: it is served", name)
		}
	}
}
