package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

// bobbin ARG...  runs the CLI, which must succeed, or with "!" fail
var _ = define("bobbin", func(ts *testscript.TestScript, negated bool, args []string) {
	if code := run(ts, append([]string{"bobbin"}, args...)); (code != 0) != negated {
		ts.Fatalf("unexpected exit code %d", code)
	}
})

// exits CODE PROGRAM ARG...  runs a program, which must exit with that code
var _ = define("exits", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) > 1, "exits CODE PROGRAM ARG...")
	wantCode(ts, run(ts, args[1:]), args[0])
})

// eventually [-stdout REGEXP] PROGRAM ARG...  repeats a program until it succeeds, and its output matches
var _ = define("eventually", func(ts *testscript.TestScript, negated bool, args []string) {
	pattern := ""
	if len(args) > 2 && args[0] == "-stdout" {
		pattern, args = args[1], args[2:]
	}
	need(ts, !negated && len(args) > 0, "eventually [-stdout REGEXP] PROGRAM ARG...")
	wanted, err := regexp.Compile("(?m)" + pattern)
	ts.Check(err)
	ts.Check(harness.Eventually(func() error {
		if code := run(ts, args); code != 0 {
			return fmt.Errorf("it still exits with %d", code)
		} else if !wanted.MatchString(ts.ReadFile("stdout")) {
			return fmt.Errorf("its output still does not match %#q", pattern)
		}
		return nil
	}))
})

// capture NAME [REGEXP]  sets a variable to the first group of a regular expression in stdout, or to its first line
var _ = define("capture", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) > 0, "capture NAME [REGEXP]")
	pattern, err := regexp.Compile("(?m)" + append(args, "(.+)")[1])
	ts.Check(err)
	match := pattern.FindStringSubmatch(ts.ReadFile("stdout"))
	if len(match) < 2 {
		ts.Fatalf("stdout has no group that matches %#q", pattern)
	}
	ts.Setenv(args[0], match[1])
})

// run makes a hang fail its own script, with the program's stacks, and not the whole package.
func run(ts *testscript.TestScript, argv []string) (code int) {
	limit := []string{"--foreground", "--signal=QUIT", fmt.Sprint(harness.Patience.Seconds())}
	started := time.Now()
	code = exitCode(ts, ts.Exec("timeout", append(limit, argv...)...))
	if time.Since(started) >= harness.Patience {
		ts.Fatalf("%s hung", argv[0])
	}
	return code
}

func exitCode(ts *testscript.TestScript, err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	ts.Check(err)
	return 0
}

func wantCode(ts *testscript.TestScript, got int, want string) {
	if strconv.Itoa(got) != want {
		ts.Fatalf("exit code %d, want %s", got, want)
	}
}

// process is a program in the background.
type process struct {
	*exec.Cmd
	ended chan struct{}
	err   error
}

// spawn NAME PROGRAM ARG...  starts a program that writes to the files NAME.out and NAME.err.
// Of the script's variables it gets PATH, HOME and BOBBIN_CONFIG.
var _ = define("spawn", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) > 1, "spawn NAME PROGRAM ARG...")
	spawn(ts, args[0], args[1:]...)
})

func spawn(ts *testscript.TestScript, name string, argv ...string) *process {
	// env looks the program up in the script's PATH, and becomes it.
	p := &process{Cmd: exec.Command("env", argv...), ended: make(chan struct{})}
	p.Dir = ts.MkAbs(".")
	for _, variable := range []string{"PATH", "HOME", "BOBBIN_CONFIG"} {
		p.Env = append(p.Env, variable+"="+ts.Getenv(variable))
	}
	stdout, err := os.Create(ts.MkAbs(name + ".out"))
	ts.Check(err)
	defer stdout.Close()
	stderr, err := os.Create(ts.MkAbs(name + ".err"))
	ts.Check(err)
	defer stderr.Close()
	p.Stdout, p.Stderr = stdout, stderr
	ts.Check(p.Start())
	go func() {
		p.err = p.Wait()
		close(p.ended)
	}()
	w := worldOf(ts)
	w.spawned[name] = p
	w.atEnd(func() {
		_ = p.Process.Kill() // it may have ended
		<-p.ended
	})
	return p
}

// signal NAME SIGNAL  signals a spawned program
var _ = define("signal", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 2 && worldOf(ts).spawned[args[0]] != nil, "signal SPAWNED SIGNAL")
	ts.Check(worldOf(ts).spawned[args[0]].Process.Signal(signalNamed(ts, args[1])))
})

// reap NAME CODE  waits for a spawned program to exit with that code, and gives its stdout and stderr
var _ = define("reap", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 2 && worldOf(ts).spawned[args[0]] != nil, "reap SPAWNED CODE")
	p := worldOf(ts).spawned[args[0]]
	select {
	case <-p.ended:
	case <-time.After(harness.Patience):
		_ = p.Process.Signal(syscall.SIGQUIT) // its stacks say where it hung
		<-p.ended
	}
	fmt.Fprint(ts.Stdout(), ts.ReadFile(args[0]+".out"))
	fmt.Fprint(ts.Stderr(), ts.ReadFile(args[0]+".err"))
	wantCode(ts, exitCode(ts, p.err), args[1])
})
