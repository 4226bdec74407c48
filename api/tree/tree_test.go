package tree

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shell(t *testing.T, dir, script string, stdin []byte) string {
	t.Helper()
	cmd := exec.Command("bash", "-euc", script)
	cmd.Dir, cmd.Stdin = dir, bytes.NewReader(stdin)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// sample makes a tree, and then runs change in it.
func sample(t *testing.T, change string) (dir string, root *os.Root) {
	dir = t.TempDir()
	shell(t, dir, `mkdir -p d/empty; seq 30000 >d/long; ln d/long hard; echo x >run; chmod +x run; echo y >$'\xff\n'
		ln -s /etc out; ln -s d in; : >$(printf 'n%.0s' {1..200}); find . -exec touch -h -d 2020-01-01 {} +; `+change, nil)
	root, err := os.OpenRoot(dir)
	check(t, err)
	t.Cleanup(func() { root.Close() })
	return dir, root
}

func pack(t *testing.T, dir string) ([]byte, Summary) {
	var out bytes.Buffer
	s, err := Pack(&out, dir)
	check(t, err)
	return out.Bytes(), s
}

func TestGNUTarRestoresTheTree(t *testing.T) {
	dir, _ := sample(t, "")
	data, s := pack(t, dir)
	if s.Entries != 9 || s.Bytes != 168898 || len(data) > 200_000 {
		t.Errorf("%+v in %d bytes", s, len(data))
	}
	restored := t.TempDir()
	shell(t, restored, "tar -x; diff -r --no-dereference . "+dir+"; test -x run -a hard -ef d/long", data)
	if again, same := pack(t, restored); !bytes.Equal(again, data) || same != s {
		t.Errorf("the restored tree packs differently: %+v", same)
	}
}

func TestDigest(t *testing.T) {
	dir, _ := sample(t, "")
	_, want := pack(t, dir)
	for change, differs := range map[string]bool{
		"echo z >run": true, "chmod -x run": true, "mv run ran": true, "ln -sfn e in": true,
		"rmdir d/empty": true, "rmdir d/empty; touch d/empty": true,
		"touch run d": false, "chmod 700 run": false, "rm hard; cp d/long hard": false,
	} {
		dir, _ := sample(t, change)
		if _, got := pack(t, dir); (got.Digest != want.Digest) != differs {
			t.Errorf("after %q the digest is %s, and was %s", change, got.Digest, want.Digest)
		}
	}
}

func TestAddUnderOtherNames(t *testing.T) {
	_, root := sample(t, "")
	var out bytes.Buffer
	w, digests := NewWriter(&out), map[string]string{}
	if _, err := w.Add(root, "missing", "x"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing path gave %v", err)
	}
	for _, c := range [][2]string{{"d", "a/b"}, {"d/", "."}, {"run", "."}, {"run", "c/e"}, {"out", "l"}} {
		s, err := w.Add(root, c[0], c[1])
		check(t, err)
		name := strings.TrimSuffix(c[0], "/")
		if earlier, ok := digests[name]; ok && earlier != s.Digest {
			t.Errorf("the digest of %s depends on its name", name)
		}
		digests[name] = s.Digest
	}
	check(t, w.Close())
	if got := shell(t, "", "tar -t | xargs", out.Bytes()); got != "a/b/ a/b/empty/ a/b/long empty/ long run c/e l\n" {
		t.Errorf("got %s", got)
	}
}

func TestRefusals(t *testing.T) {
	dir, root := sample(t, "mkfifo d/pipe; mkdir -p deep/$(printf 'nnnnnnnnn/%.0s' {1..420})")
	socket, err := net.Listen("unix", dir+"/s")
	check(t, err)
	defer socket.Close()
	for _, c := range [][3]string{
		{"d", "x", `"d/pipe" is a named pipe`},
		{"s", "x", `"s" is a socket`},
		{"out/passwd", "x", `"out" is a symbolic link`},
		{"in/long", "x", `"in" is a symbolic link`},
		{"../x", "x", "escapes"},
		{"/etc", "x", "relative"},
		{"run", "../x", "relative"},
		{"deep", "x", "longer than 4095"},
	} {
		_, err := NewWriter(io.Discard).Add(root, c[0], c[1])
		if err == nil || !strings.Contains(err.Error(), c[2]) || strings.Contains(err.Error(), dir) {
			t.Errorf("%s as %s gave %v, want %q", c[0], c[1], err, c[2])
		}
	}
}

func TestTooManyEntries(t *testing.T) {
	_, root := sample(t, "")
	for room, want := range map[int64]error{9: nil, 8: errTooMany, 2: errTooMany} {
		w := NewWriter(io.Discard)
		w.entries = MaxEntries - room
		if _, err := w.Add(root, ".", "."); !errors.Is(err, want) {
			t.Errorf("with room for %d: %v", room, err)
		}
	}
}

// meddler calls change before each write.
type meddler struct {
	bytes.Buffer
	change func()
}

func (m *meddler) Write(p []byte) (int, error) {
	m.change()
	return m.Buffer.Write(p)
}

func TestFileThatChangesSize(t *testing.T) {
	for _, size := range []int64{10, 1 << 20} {
		dir, root := sample(t, "")
		out := &meddler{change: func() { check(t, os.Truncate(dir+"/hard", size)) }}
		w := NewWriter(out)
		if _, err := w.Add(root, "hard", "."); err == nil || !strings.Contains(err.Error(), `"hard" changed`) || w.Close() == nil {
			t.Errorf("at size %d: %v", size, err)
		}
		r := tar.NewReader(&out.Buffer)
		_, _ = r.Next()
		if _, err := r.Next(); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("at size %d the stream reads as %v", size, err)
		}
	}
}
