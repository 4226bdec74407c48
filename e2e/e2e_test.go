// Package e2e runs the stories in testdata against the real programs and a real containerd.
//
//	sudo go test ./e2e -run 'TestScripts/NAME' [-v] [-testwork]
//
// The scripts are in the language of github.com/rogpeppe/go-internal/testscript. Each further command
// is described where it is defined, and a file adds its own with `var _ = define("name", function)`.
// A "#" starts a comment also inside a word, so a resource's name is quoted: $ORIGIN/a.tar'#name'.
// After every script, its cluster is checked for leaks, stopped, and checked again.
package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/johannesboyne/gofakes3/backend/s3mem"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

// bin holds the programs under test.
var bin string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "bobbin-e2e-")
	if err == nil && os.Geteuid() != 0 {
		err = errors.New("these tests start containers, so they need root: run `make test`")
	}
	// Scripts also run the programs as other users.
	if err = cmp.Or(err, os.Chmod(dir, 0o755)); err == nil {
		bin, err = harness.Programs(dir)
	}
	code := 1
	if err == nil {
		code = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, err)
	}
	os.RemoveAll(dir)
	os.Exit(code)
}

type command = func(ts *testscript.TestScript, negated bool, args []string)

var commands = map[string]command{}

// define adds a command to the scripts' language.
//
//nolint:unparam // the result lets it be called in a declaration
func define(name string, run command) command {
	commands[name] = run
	return run
}

// world is what one script has started.
type world struct {
	t       testing.TB
	cluster *harness.Cluster
	origin  *origin
	buckets *s3mem.Backend
	spawned map[string]*process
	hosts   map[string]machine
	// cleanups run in reverse, after the cluster has stopped.
	cleanups []func()
}

func worldOf(ts *testscript.TestScript) *world { return ts.Value(worldKey{}).(*world) }

type worldKey struct{}

func (w *world) atEnd(cleanup func()) { w.cleanups = append(w.cleanups, cleanup) }

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{Dir: "testdata", Cmds: commands, RequireUniqueNames: true, Setup: setUp})
}

func setUp(env *testscript.Env) error {
	w := &world{t: env.T().(testing.TB), spawned: map[string]*process{}}
	env.Values[worldKey{}] = w
	env.Setenv("PATH", bin+":"+env.Getenv("PATH"))
	repository, err := filepath.Abs("..")
	if err != nil {
		return err
	}
	env.Setenv("REPOSITORY", repository)
	env.Defer(func() {
		w.closeCluster()
		for i := range w.cleanups {
			w.cleanups[len(w.cleanups)-1-i]()
		}
	})
	// Workers and servers read the script's files as users other than root.
	return os.Chmod(filepath.Dir(env.WorkDir), 0o755)
}

func (w *world) closeCluster() {
	if w.cluster == nil {
		return
	}
	finish := w.cluster.Close
	if w.t.Failed() {
		finish = w.cluster.Stop // its jobs may never end
	}
	if err := finish(); err != nil {
		w.t.Error(err)
	}
	if w.t.Failed() {
		w.t.Log(w.cluster.Logs())
	}
}

// need fails the script unless a command is used as its synopsis says.
func need(ts *testscript.TestScript, ok bool, synopsis string) {
	if !ok {
		ts.Fatalf("usage: %s", synopsis)
	}
}
