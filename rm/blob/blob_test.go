package blob

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

var uploads, results = Shelf{Owner: "ana"}, Shelf{Owner: "ana", Job: "job_1"}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *Store {
	t.Helper()
	s, err := Open(dir, 1<<30)
	check(t, err)
	return s
}

func write(t *testing.T, s *Store, shelf Shelf, content string) (digest string) {
	t.Helper()
	blob, err := s.Write(shelf, strings.NewReader(content))
	check(t, err)
	if want := fmt.Sprintf("%x", sha256.Sum256([]byte(content))); blob.Sha256 != want || blob.Size != int64(len(content)) {
		t.Fatalf("%q was stored as %v", content, blob)
	}
	return blob.Sha256
}

func has(t *testing.T, s *Store, shelf Shelf, digest string) bool {
	t.Helper()
	file, err := s.Read(shelf, digest)
	if errors.Is(err, fs.ErrNotExist) {
		return false
	}
	check(t, err)
	defer file.Close()
	content, err := io.ReadAll(file)
	check(t, err)
	if fmt.Sprintf("%x", sha256.Sum256(content)) != digest {
		t.Fatalf("blob %s holds %q", digest, content)
	}
	return true
}

func age(t *testing.T, s *Store, shelf Shelf, digest string) {
	t.Helper()
	check(t, os.Chtimes(filepath.Join(s.path(shelf), digest), time.Time{}, time.Now().Add(-48*time.Hour)))
}

func TestBlobsOutliveTheStoreAndPartialOnesDoNot(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, dir := range []string{"b", "./nested/blobs/", t.TempDir()} {
		s := open(t, dir)
		full, empty := write(t, s, uploads, "content"), write(t, s, results, "")
		check(t, os.WriteFile(filepath.Join(s.partial(), "half"), nil, 0o600))
		s = open(t, dir)
		if left, err := os.ReadDir(s.partial()); !has(t, s, uploads, full) || !has(t, s, results, empty) || len(left) > 0 || err != nil {
			t.Errorf("%s: a blob is missing, or %v is left (%v)", dir, left, err)
		}
	}
}

func TestShelvesAreApart(t *testing.T) {
	s := open(t, t.TempDir())
	digest := write(t, s, uploads, "content")
	if has(t, s, Shelf{Owner: "bo"}, digest) || has(t, s, results, digest) || s.Keep("bo", digest) {
		t.Error("an upload is seen on another shelf")
	}
	for _, name := range []string{"", ".", "../../ana/uploads/" + digest} {
		if has(t, s, Shelf{Owner: "bo"}, name) || s.Keep("ana", name) {
			t.Errorf("%q is taken for a digest", name)
		}
	}
	other := Shelf{"ana", "job_2"}
	write(t, s, results, "content")
	write(t, s, other, "content")
	check(t, s.RemoveJob("ana", "job_1"))
	if has(t, s, results, digest) || !has(t, s, other, digest) || !has(t, s, uploads, digest) {
		t.Error("RemoveJob must remove that job's blobs, and no others")
	}
}

func TestBrokenWriteLeavesNothing(t *testing.T) {
	s, broken := open(t, t.TempDir()), errors.New("broken")
	if _, err := s.Write(uploads, io.MultiReader(strings.NewReader("half"), iotest.ErrReader(broken))); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
	if left, err := filepath.Glob(filepath.Join(s.dir, "*", "*")); len(left) > 0 || err != nil {
		t.Errorf("%v is left (%v)", left, err)
	}
}

func TestSweepRemovesOnlyOldUnnamedUploads(t *testing.T) {
	s, digests := open(t, t.TempDir()), map[string]string{}
	for _, name := range []string{"unused", "named", "kept", "rewritten"} {
		digests[name] = write(t, s, uploads, name)
		age(t, s, uploads, digests[name])
	}
	result := write(t, s, results, "result")
	age(t, s, results, result)
	s.Keep("ana", digests["kept"])
	write(t, s, uploads, "rewritten")
	check(t, s.Sweep(time.Now().Add(-time.Hour), func(_, digest string) bool { return digest == digests["named"] }))
	for name, digest := range digests {
		if got := has(t, s, uploads, digest); got != (name != "unused") {
			t.Errorf("the %s upload is there: %v", name, got)
		}
	}
	if !has(t, s, results, result) {
		t.Error("a job's result was swept")
	}
}

func TestKeepDuringSweepIsHonoured(t *testing.T) {
	s := open(t, t.TempDir())
	digest := write(t, s, uploads, "content")
	age(t, s, uploads, digest)
	var kept bool
	check(t, s.Sweep(time.Now().Add(-time.Hour), func(_, _ string) bool {
		kept = s.Keep("ana", digest)
		return false
	}))
	if !kept || !has(t, s, uploads, digest) {
		t.Errorf("Keep said %v, and the upload must still be there", kept)
	}
}
