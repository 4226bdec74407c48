package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/rogpeppe/go-internal/testscript"
	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

// cluster start [K=V...] [FLAG...]  runs `bobbin dev` in $CLUSTER, and sets $BOBBIN_CONFIG
// cluster start-with PROGRAM ARG... does so through a program that ends by executing `bobbin dev`
// cluster idle                      waits until all jobs have ended and left nothing behind
// cluster traces                    prints what it would be waiting for
// cluster stop                      interrupts it, also in mid-job, and checks for leaks
// cluster signal DAEMON SIGNAL      signals manager, containerd or node-N with KILL, STOP, CONT and so on
// cluster restart DAEMON [SIGNAL]   kills it, and waits for its successor's process
// cluster touch NAME                makes /task/NAME in every container, for tasks that wait for it
//
// A node offers 16 CPUs and 64 GiB unless the flags say otherwise, whatever the host has.
// Directories named $WORK/disk*/cache are checked as cache directories too.
var _ = define("cluster", func(ts *testscript.TestScript, negated bool, args []string) {
	w := worldOf(ts)
	need(ts, !negated && len(args) > 0 && strings.HasPrefix(args[0], "start") == (w.cluster == nil), "cluster start, and then its other verbs")
	switch verb, args := args[0], args[1:]; {
	case verb == "start":
		startCluster(ts, clusterOptions(ts, args))
	case verb == "start-with":
		o := clusterOptions(ts, nil)
		o.Command = args
		startCluster(ts, o)
	case verb == "idle":
		ts.Check(w.cluster.CheckIdle())
	case verb == "traces":
		found, err := w.cluster.Traces()
		ts.Check(err)
		fmt.Fprintln(ts.Stdout(), strings.Join(found, "\n"))
	case verb == "stop":
		ts.Check(w.cluster.Stop())
		ts.Check(w.cluster.CheckStopped())
		w.cluster = nil
	case verb == "signal" && len(args) == 2:
		ts.Check(w.cluster.Signal(args[0], signalNamed(ts, args[1])))
	case verb == "restart" && len(args) > 0:
		ts.Check(w.cluster.Restart(args[0], signalNamed(ts, append(args, "KILL")[1])))
	case verb == "touch" && len(args) == 1:
		touchInTasks(ts, args[0])
	default:
		need(ts, false, "cluster start|idle|traces|stop|signal|restart|touch")
	}
})

func clusterOptions(ts *testscript.TestScript, args []string) harness.Options {
	work := ts.Getenv("WORK")
	o := harness.Options{Bin: bin, Dir: filepath.Join(work, "cluster"), Env: []string{"BOBBIN_KILL_GRACE=1s"}}
	o.CacheDirs = []string{filepath.Join(work, "disk*", "cache")}
	for len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		o.Env, args = append(o.Env, args[0]), args[1:]
	}
	o.Args = append([]string{"--cpus=16", "--memory=64GiB"}, args...)
	return o
}

func startCluster(ts *testscript.TestScript, o harness.Options) {
	cluster, err := harness.Start(o)
	ts.Check(err)
	worldOf(ts).cluster = cluster
	ts.Setenv("CLUSTER", cluster.Dir)
	ts.Setenv("BOBBIN_CONFIG", cluster.Config())
}

func touchInTasks(ts *testscript.TestScript, name string) {
	dirs, err := filepath.Glob(filepath.Join(worldOf(ts).cluster.Dir, "node-*/containers/*/fs/task"))
	ts.Check(err)
	if len(dirs) == 0 {
		ts.Fatalf("no container is running")
	}
	for _, dir := range dirs {
		// A container may end meanwhile.
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o644); !os.IsNotExist(err) {
			ts.Check(err)
		}
	}
}

func signalNamed(ts *testscript.TestScript, name string) syscall.Signal {
	signal := unix.SignalNum("SIG" + name)
	need(ts, signal != 0, "a signal is named as INT or KILL")
	return signal
}

// tmpfs DIR SIZE  mounts a small disk until the script ends
var _ = define("tmpfs", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 2, "tmpfs DIR SIZE")
	w, dir := worldOf(ts), ts.MkAbs(args[0])
	ts.Check(os.MkdirAll(dir, 0o755))
	ts.Check(unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755,size="+args[1]))
	w.atEnd(func() {
		if err := unix.Unmount(dir, unix.MNT_DETACH); err != nil {
			w.t.Error(err)
		}
	})
})
