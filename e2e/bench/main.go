// Command bench measures Bobbin beside the plain tools, through the real command line, and prints a
// Markdown table. It keeps its inputs for the next run, and removes all else.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

type benchCase struct {
	name, about string
	run         func(*bench) error
}

var cases = []benchCase{
	{"P1", "16 tasks share the environment, cold", (*bench).sharedCold},
	{"P2", "the same job again", (*bench).sharedWarm},
	{"P3", "one cold tar.gz", (*bench).gzip},
	{"P3-zstd", "one cold tar.zst", (*bench).zstd},
	{"P4", "one cold large file, verified", (*bench).largeFile},
	{"P4-limited", "the same, from an origin that limits each connection", (*bench).largeFileLimited},
	{"P5", "one short task", (*bench).oneTask},
	{"P6", "fresh containers a second", (*bench).manyTasks},
	{"P7", "tasks a second with reuse", (*bench).reusedTasks},
	{"P8", "memory of an idle agent, and for each running task", (*bench).footprint},
	{"P9-rate", "attempts a second through a manager with simulated agents", (*bench).throughput},
	{"P9-logs", "the same, with tasks that print", (*bench).throughputWithLogs},
	{"P9-core", "placements a second in the manager's core", (*bench).coreThroughput},
	{"P9-million", "a job of a million tasks, and queries under its load", (*bench).millionTasks},
	{"P9-reconnect", "all agents reconnect at once", (*bench).reconnection},
	{"P9-history", "queries and a restart with a long history", (*bench).history},
	{"P10", "eight nodes want one archive, from an origin that limits them all together", (*bench).peerTransfer},
	{"P10-small", "eight nodes want the smallest file that they share", (*bench).peersSmallest},
	{"P10-alone", "one node, with peer transfer on and off", (*bench).peersAlone},
	{"failover", "a standby takes over, and etcd loses a member", (*bench).failover},
	{"failover-rate", "attempts a second on etcd, beside bbolt", (*bench).storeRates},
	{"zip", "one cold zip", (*bench).zip},
	{"xz", "one cold tar.xz", (*bench).xz},
	{"tiny", "an archive of tiny files", (*bench).tinyFiles},
	{"many", "many small resources on one task", (*bench).manyResources},
	{"latency", "small resources from a distant origin", (*bench).distantOrigin},
	{"memory", "the worker's peak memory", (*bench).workerMemory},
	{"shuffle", "a shuffle's time, records and mounts", (*bench).shuffle},
	{"locality", "tasks that land where their input is", (*bench).locality},
	{"dashboard", "each page of bobbin ui, on a small job and a very large one", (*bench).dashboard},
	{"restart", "an agent's restart under load, and its memory with a full cache", (*bench).agentRestart},
}

// bench is what a case works with.
type bench struct {
	ctx    context.Context
	runs   int
	size   scale
	bin    string
	inputs inputs
	origin *origin
	// dir is the running case's own, and cleanups undo what it started.
	dir      string
	cleanups []func() error
	rows     []row
}

func main() {
	log.SetFlags(0)
	b := &bench{size: fullScale}
	flag.IntVar(&b.runs, "runs", 3, "take the median of this `many` runs")
	quick := flag.Bool("quick", false, "use tiny inputs, to check the benchmark itself")
	flag.StringVar(&b.inputs.environment, "env", "", "the environment: a tar.gz `file` with bin/python (default: made with micromamba)")
	flag.StringVar(&b.inputs.dir, "inputs", ".build/inputs", "the `directory` that keeps the inputs")
	flag.StringVar(&b.bin, "bin", "bin", "the `directory` of Bobbin's programs")
	// Unlike /tmp, /var/tmp is on a disk everywhere.
	scratch := flag.String("scratch", "/var/tmp", "the `directory` that both sides write under")
	cases = append(cases, widthCases()...)
	flag.Usage = usage
	flag.Parse()
	if *quick {
		b.size = quickScale
	}
	chosen, err := choose(flag.Args())
	if err == nil {
		err = b.runAll(chosen, *scratch)
	}
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func usage() {
	log.Print("Usage: make bench ARGS='[flags] [CASE...]'\n\nFlags:")
	flag.PrintDefaults()
	log.Print("\nCases (a name such as P3 includes its variants):")
	for _, c := range cases {
		log.Printf("  %-14s %s", c.name, c.about)
	}
}

func choose(names []string) (chosen []benchCase, err error) {
	if len(names) == 0 {
		return cases, nil
	}
	for _, name := range names {
		before := len(chosen)
		for _, c := range cases {
			if family, _, _ := strings.Cut(c.name, "-"); strings.EqualFold(name, c.name) || strings.EqualFold(name, family) {
				chosen = append(chosen, c)
			}
		}
		if len(chosen) == before {
			return nil, fmt.Errorf("there is no case %q: -help lists them, and flags come first", name)
		}
	}
	return chosen, nil
}

func (b *bench) runAll(chosen []benchCase, scratch string) (err error) {
	if b.runs < 1 {
		return errors.New("-runs must be at least 1")
	} else if os.Geteuid() != 0 {
		return errors.New("containers need root: run make bench")
	}
	var stop func()
	b.ctx, stop = signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	if b.bin, err = filepath.Abs(b.bin); err != nil {
		return err
	}
	if scratch, err = filepath.Abs(scratch); err != nil {
		return err
	}
	if err := b.inputs.open(b.size); err != nil {
		return err
	}
	defer func() {
		printTable(os.Stdout, b.rows)
		err = errors.Join(err, b.inputs.giveBack())
	}()
	for _, c := range chosen {
		log.Printf("%s: %s", c.name, c.about)
		if failure := b.runCase(c, scratch); b.ctx.Err() != nil {
			return errors.New("interrupted")
		} else if errors.Is(failure, errNoEnvironment) {
			return failure
		} else if failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", c.name, failure))
		}
	}
	return err
}

// runCase gives a case a directory and an origin of its own, so that none depends on those before it.
func (b *bench) runCase(c benchCase, scratch string) (err error) {
	if b.dir, err = os.MkdirTemp(scratch, "bobbin-bench"); err != nil {
		return err
	}
	b.cleanups = []func() error{func() error { return os.RemoveAll(b.dir) }}
	defer func() {
		for _, cleanup := range slices.Backward(b.cleanups) {
			err = errors.Join(err, cleanup())
		}
	}()
	if err := os.Chmod(b.dir, 0o755); err != nil {
		return err
	}
	if b.origin, err = b.startOrigin(); err != nil {
		return err
	}
	return c.run(b)
}

func (b *bench) atEnd(cleanup func() error) { b.cleanups = append(b.cleanups, cleanup) }
