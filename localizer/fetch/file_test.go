package fetch

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// rooted allows a new directory, which everyone can reach, and has one beside it that is not allowed.
func rooted(t *testing.T) (f *Fetcher, root, outside string) {
	dir := t.TempDir()
	check(t, os.Chmod(filepath.Dir(dir), 0o755))
	writeTree(t, dir, files{"real/.keep": "", "root": "-> real", "root2/a": "outside"})
	return newFetcher(t, Policy{FileRoots: []string{dir + "/root"}}, time.Minute), dir + "/root", dir + "/root2"
}

func TestFileStaysUnderItsRoot(t *testing.T) {
	f, root, outside := rooted(t)
	writeTree(t, root, files{"d/a b": "inside", "in": "-> " + root + "/d/a b", "out": "-> ../root2/a", "d/out": "-> " + outside})
	check(t, syscall.Mkfifo(root+"/pipe", 0o644))
	for _, name := range []string{"/d/a%20b", "/d/a b", "/in"} {
		run(t, f, file("file://"+root+name)).isFile([]byte("inside"))
	}
	for _, name := range []string{root + "/out", root + "/d/out/a", root + "/../root2/a", outside + "/a", outside + "/missing"} {
		run(t, f, file("file://"+name)).fails(v1.Failure_BAD_SOURCE, "not under an allowed root")
	}
	run(t, f, file("file://"+root+"/d")).isTree(files{"a b": "inside", "out": "-> " + outside})
	run(t, f, file("file://"+root+"/missing")).fails(v1.Failure_BAD_SOURCE, "no such file")
	run(t, f, file("file://"+root+"/pipe")).fails(v1.Failure_BAD_SOURCE, "neither a file nor a directory")
	run(t, loopback(t), file("file://"+root+"/in")).fails(v1.Failure_BAD_SOURCE, "--file-root")
}

func TestPublicFileIsWorldReadable(t *testing.T) {
	f, root, _ := rooted(t)
	writeTree(t, root, files{"d/e/a": "x"})
	for _, source := range []string{"/d/e/a", "/d"} {
		r := file("file://" + root + source)
		r.Resource.Visibility = v1.Resource_PUBLIC
		check(t, run(t, f, r).err)
		for _, closed := range []string{"", "/d/e", "/d/e/a"} {
			check(t, os.Chmod(root+closed, 0o750))
			run(t, f, r).fails(v1.Failure_BAD_SOURCE, "world-readable")
			check(t, run(t, f, file(r.Resource.Source)).err)
			check(t, os.Chmod(root+closed, 0o755))
		}
	}
}

func TestFileFreshness(t *testing.T) {
	t.Parallel()
	f, root, _ := rooted(t)
	writeTree(t, root, files{"d/e/a": "one", "d/\xff/b": "b"})
	one, all := file("file://"+root+"/d/e/a"), archive("file://"+root+"/d")
	time.Sleep(2100 * time.Millisecond)
	first, tree := run(t, f, one).isFile([]byte("one")), run(t, f, all).isTree(files{"e/a": "one", "\xff/b": "b"})
	run(t, f, one.knowing(first.Version)).isUnchanged(first.Version)
	run(t, f, all.knowing(tree.Version)).isUnchanged(tree.Version)
	run(t, f, matching(all.Resource.Source, "^e/").pinned(tree)).isTree(files{"e/a": "one"})

	writeTree(t, root, files{"d/e/a": "two"})
	run(t, f, one.knowing(first.Version)).isFile([]byte("two"))
	run(t, f, all.knowing(tree.Version)).isTree(files{"e/a": "two", "\xff/b": "b"})
	run(t, f, all.pinned(tree)).fails(v1.Failure_SOURCE_CHANGED, "changed")
	equal(t, "version of a file that has not settled", trusted("v", time.Now().Add(time.Hour)), "")
}

func TestFileThatChangesIsReadAgain(t *testing.T) {
	f, root, _ := rooted(t)
	for _, source := range []string{"/d/a", "/d"} {
		writeTree(t, root, files{"d/a": "old"})
		dir, changed := t.TempDir(), false
		result, err := f.Fetch(t.Context(), file("file://"+root+source), dir, new(Meter), func(int64) error {
			if !changed {
				changed = true
				writeTree(t, root, files{"d/a": "longer"})
			}
			return nil
		})
		check(t, err)
		equal(t, "bytes", result.Bytes, int64(len("longer")))
		check(t, removeAll(dir))
	}
}
