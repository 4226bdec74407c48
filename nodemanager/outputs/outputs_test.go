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

// taken returns a store that has taken an output of these files.
func taken(t *testing.T, files ...string) (s Store, content string) {
	s, task := Store{t.TempDir()}, t.TempDir()
	for _, name := range files {
		path := filepath.Join(task, "out", name)
		check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(name), 0o644)))
	}
	// An agent that restarts takes it again.
	for range 2 {
		var err error
		content, err = s.Take(attempt, task)
		check(t, err)
	}
	return s, content
}

func commit(t *testing.T, s Store, partitions int32) *v1.Output {
	t.Helper()
	output, err := s.Commit(attempt, partitions)
	check(t, err)
	return output
}

func packed(t *testing.T, s Store, partition *int32) string {
	var stream bytes.Buffer
	w := tree.NewWriter(&stream)
	check(t, errors.Join(s.Pack(w, attempt, partition), w.Close()))
	var names []string
	for r := tar.NewReader(&stream); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(names, " ")
		}
		check(t, err)
		names = append(names, strings.TrimSuffix(header.Name, "/"))
	}
}

func TestReadersGetTheirPartition(t *testing.T) {
	s, _ := taken(t, "0", "00001.parquet", "1/a")
	commit(t, s, 3)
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
		s, _ := taken(t, name)
		_, err := s.Commit(attempt, 3)
		if f := failure.From(err, v1.Failure_NODE_FAULT); f.GetReason() != v1.Failure_BAD_OUTPUT || !strings.Contains(f.Message, "name it 0 to 2") {
			t.Errorf("%s: got %v", name, f)
		}
	}
}

func TestALinkInPlaceOfOutIsRefused(t *testing.T) {
	task := t.TempDir()
	check(t, os.Symlink(t.TempDir(), filepath.Join(task, "out")))
	if _, err := (Store{t.TempDir()}).Take(attempt, task); failure.From(err, v1.Failure_NODE_FAULT).GetReason() != v1.Failure_BAD_OUTPUT {
		t.Errorf("got %v", err)
	}
}

func TestEqualOutputsHaveEqualDigests(t *testing.T) {
	first, _ := taken(t, "a", "b/\xff")
	second, _ := taken(t, "b/\xff", "a")
	empty, _ := taken(t)
	want := commit(t, first, 0)
	if !proto.Equal(want, commit(t, first, 0)) || !proto.Equal(want, commit(t, second, 0)) || want.Digest == commit(t, empty, 0).Digest {
		t.Errorf("%v does not follow the content", want)
	}
	if got := packed(t, empty, nil); got != "7" {
		t.Errorf("an empty output is %q", got)
	}
}

func TestDamageIsFoundOnReading(t *testing.T) {
	for name, damage := range map[string]func(s Store, content string) error{
		"changed":  func(_ Store, content string) error { return os.WriteFile(content+"/a", []byte("b"), 0o644) },
		"deleted":  func(_ Store, content string) error { return os.Remove(content + "/a") },
		"manifest": func(s Store, _ string) error { return os.Truncate(filepath.Join(s.dirOf(attempt), manifestName), 3) },
		"job over": func(s Store, _ string) error { return s.RemoveJob(attempt.Task.Job.String()) },
	} {
		s, content := taken(t, "a")
		commit(t, s, 0)
		check(t, damage(s, content))
		if s.Pack(tree.NewWriter(io.Discard), attempt, nil) == nil {
			t.Errorf("%s: it is served", name)
		}
	}
}
