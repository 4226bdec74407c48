// Package chaos runs jobs with known answers on a manager and three agents, each on a host of its
// own, while a seeded schedule of faults strikes them. The seed fixes the jobs and the faults, but
// not how real processes interleave, so a failure keeps the daemons' logs.
//
//	sudo go test ./e2e/chaos -v -run Chaos [-seed N] [-faults N] [-attempts N] [-soak DURATION]
//	sudo go test ./e2e/chaos -v -run Failover [-seed N] [-failover-faults N]    # two managers on etcd
package chaos

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bobbin-run/bobbin/e2e/harness"
)

var (
	seed        = flag.Uint64("seed", 1, "the seed of the jobs and the faults")
	minFaults   = flag.Int("faults", 45, "go on until this many faults have struck")
	minAttempts = flag.Int("attempts", 400, "go on until this many attempts have run")
	soak        = flag.Duration("soak", 0, "go on for this long, never kill the manager, and let jobs expire")
	limit       = flag.Duration("limit", 8*time.Minute, "fail if that takes longer")
)

// Enough jobs at once to keep the nodes busy while some wait for a node that is away.
const jobsAtOnce = 8

// mode is what a run's cluster is like, and what strikes it.
type mode struct {
	standby                bool
	faults                 []fault
	minFaults, minAttempts int
	longestGap             time.Duration
}

func withOneManager() mode {
	return mode{faults: faults, minFaults: *minFaults, minAttempts: *minAttempts, longestGap: 1400 * time.Millisecond}
}

func TestChaos(t *testing.T) { playChecked(t, withOneManager()) }

func playChecked(t *testing.T, m mode) {
	bin, err := harness.Programs(openDir(t))
	if err != nil {
		t.Fatal(err)
	}
	dir := openDir(t)
	if err := play(t, m, bin, dir); err != nil {
		t.Fatalf("with -seed %d: %v\nthe daemons' logs are in %s", *seed, err, keepLogs(t, dir))
	}
}

// openDir is a temporary directory that workers, which are not root, can enter.
func openDir(t *testing.T) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	if err = errors.Join(err, os.Chmod(dir, 0o755), os.Chmod(filepath.Dir(dir), 0o755)); err != nil {
		t.Fatal(err)
	}
	return dir
}

func keepLogs(t *testing.T, dir string) string {
	kept, err := os.MkdirTemp("", "bobbin-chaos-")
	logs, _ := filepath.Glob(filepath.Join(dir, "*", "log")) // the pattern is valid
	for _, path := range logs {
		text, readErr := os.ReadFile(path)
		err = errors.Join(err, readErr, os.WriteFile(filepath.Join(kept, filepath.Base(filepath.Dir(path))), text, 0o600))
	}
	if err != nil {
		t.Error(err)
	}
	return kept
}

// run is one chaos run.
type run struct {
	*world
	mode
	tally tally
	began time.Time
}

// play returns the first broken guarantee. Trouble with the test's own set-up fails t.
func play(t *testing.T, m mode, bin, dir string) (err error) {
	r := &run{world: newWorld(t, bin, dir, m.standby), mode: m}
	defer func() {
		if err = errors.Join(err, r.Stop()); err == nil {
			err = r.CheckStopped()
		}
	}()
	ctx, cancel := context.WithTimeoutCause(t.Context(), *limit, fmt.Errorf("the run did not end within -limit %s", *limit))
	defer cancel()

	// One calm job shows what the daemons hold once they have done some work.
	if err := r.runJob(ctx, newJob(0, r.users, r.origin.url, r.witness.env)); err != nil {
		return err
	}
	before, err := r.atRest()
	if err != nil {
		return err
	}
	r.began = time.Now()
	memory, err := r.storm(ctx)
	t.Logf("seed %d: in %s, %d attempts ran their program\n%s", *seed, time.Since(r.began).Round(time.Second), r.witness.count(), &r.tally)
	if err != nil {
		return err
	}
	after, err := r.atRest()
	if err != nil {
		return err
	}
	if m.standby {
		return errors.Join(r.checkEachJobOnce(ctx), r.witness.complaint(), r.checkTakeovers(before["manager"], after["manager"]))
	}
	return errors.Join(r.checkEachJobOnce(ctx), r.witness.complaint(), r.checkPeersServed(), checkFlat(t, before, after, memory))
}

// progress reaches 1 when the run has had enough of faults, attempts and time.
func (r *run) progress() float64 {
	return min(float64(r.tally.total("faults"))/float64(r.minFaults), float64(r.witness.count())/float64(r.minAttempts),
		float64(time.Since(r.began))/float64(max(*soak, 1)))
}

// storm returns when the faults have ended, and every job has been checked.
func (r *run) storm(ctx context.Context) (memory memorySamples, err error) {
	group, ctx := errgroup.WithContext(ctx)
	going := func() bool { return ctx.Err() == nil && r.progress() < 1 }
	group.Go(func() error { return r.strikeWhile(ctx, going) })
	group.Go(func() error {
		memory = r.sampleWhile(ctx, going)
		return nil
	})
	group.Go(func() error {
		for random := stream("sources", 0); going(); pause(ctx, time.Second) {
			r.origin.change(sources[random.IntN(len(sources))])
		}
		return nil
	})
	lanes := make(chan struct{}, jobsAtOnce)
	for number := 1; going(); number++ {
		lanes <- struct{}{}
		group.Go(func() error {
			defer func() { <-lanes }()
			return r.runJob(ctx, newJob(number, r.users, r.origin.url, r.witness.env))
		})
	}
	if err = group.Wait(); err == nil && r.progress() < 1 {
		err = context.Cause(ctx)
	}
	return memory, err
}

// stream gives each purpose random numbers of its own, whatever the others have drawn.
func stream(purpose string, number int) *rand.Rand {
	var key [32]byte
	copy(key[:], fmt.Sprint(*seed, " ", number, " ", purpose))
	return rand.New(rand.NewChaCha8(key))
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)+1))
}

func pause(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}

// tally counts things by kind, under headings.
type tally struct {
	mutex  sync.Mutex
	counts map[string]map[string]int
}

func (t *tally) add(heading, kind string) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if t.counts == nil {
		t.counts = map[string]map[string]int{}
	}
	if t.counts[heading] == nil {
		t.counts[heading] = map[string]int{}
	}
	t.counts[heading][kind]++
}

func (t *tally) total(heading string) (sum int) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	for _, n := range t.counts[heading] {
		sum += n
	}
	return sum
}

// String may be called once nothing adds any more.
func (t *tally) String() string {
	var text strings.Builder
	for _, heading := range slices.Sorted(maps.Keys(t.counts)) {
		fmt.Fprintf(&text, "%6d %s\n", t.total(heading), heading)
		for _, kind := range slices.Sorted(maps.Keys(t.counts[heading])) {
			fmt.Fprintf(&text, "%12d %s\n", t.counts[heading][kind], kind)
		}
	}
	return text.String()
}
