package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// watched are the daemons that live long enough to show growth.
var watched = []string{"manager", spared}

// holdings are what a daemon keeps with no job running.
type holdings struct{ goroutines, files int }

// atRest checks for leaks, and counts what the watched daemons hold. Their goroutines are counted in
// the dump that SIGQUIT prints, so they are restarted.
func (r *run) atRest() (map[string]holdings, error) {
	if err := r.CheckIdle(); err != nil {
		return nil, err
	}
	held := map[string]holdings{}
	for _, daemon := range slices.Backward(watched) {
		process, logPath := r.Process(daemon), filepath.Join(r.Dir, daemon, "log")
		files, filesErr := os.ReadDir(fmt.Sprintf("/proc/%d/fd", process.Pid))
		earlier, logErr := os.Stat(logPath)
		if err := errors.Join(filesErr, logErr, r.Restart(daemon, syscall.SIGQUIT)); err != nil {
			return nil, err
		}
		log, err := os.ReadFile(logPath)
		if err != nil {
			return nil, err
		}
		dump := string(log[earlier.Size():])
		goroutines := strings.Count(dump, "\ncreated by ") - strings.Count(dump, "\ncreated by runtime.")
		if goroutines == 0 {
			return nil, fmt.Errorf("%s printed no goroutines at SIGQUIT", daemon)
		}
		held[daemon] = holdings{goroutines, len(files)}
	}
	return held, r.CheckIdle() // which waits for the manager to answer
}

// memorySamples holds, for each watched daemon, the KiB of its latest process, second by second.
type memorySamples map[string][]int

// Mapped files are left out: the kernel takes those pages back when it needs them.
var ownMemory = regexp.MustCompile(`RssAnon:\s*(\d+)`)

func (r *run) sampleWhile(ctx context.Context, going func() bool) memorySamples {
	samples, pids := memorySamples{}, map[string]int{}
	for ; going(); pause(ctx, time.Second) {
		for _, daemon := range watched {
			if pid := r.Process(daemon).Pid; pid != pids[daemon] {
				samples[daemon], pids[daemon] = nil, pid
			}
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pids[daemon])) // it may be dead
			if match := ownMemory.FindSubmatch(status); match != nil {
				size, _ := strconv.Atoi(string(match[1]))
				samples[daemon] = append(samples[daemon], size)
			}
		}
	}
	return samples
}

// checkFlat allows for idle connections and the collector's swings, and so for nothing that grows by the attempt.
func checkFlat(t *testing.T, before, after map[string]holdings, memory memorySamples) (err error) {
	const spareGoroutines, spareFiles, spareKiB = 25, 12, 12 << 10
	for _, daemon := range watched {
		first, last, samples := before[daemon], after[daemon], memory[daemon]
		if len(samples) < 4 {
			return fmt.Errorf("the last process of %s lived for only %d s", daemon, len(samples))
		}
		var quarters [4]int
		for i := range quarters {
			quarter := slices.Sorted(slices.Values(samples[i*len(samples)/4 : (i+1)*len(samples)/4]))
			quarters[i] = quarter[len(quarter)/2]
		}
		figures := fmt.Sprintf("%s: at rest %d -> %d goroutines and %d -> %d open files; median KiB in each quarter of its last %d s: %v",
			daemon, first.goroutines, last.goroutines, first.files, last.files, len(samples), quarters)
		t.Log(figures)
		// In the first quarter a new process is still warming up.
		if last.goroutines > first.goroutines+spareGoroutines || last.files > first.files+spareFiles || quarters[3] > quarters[1]+spareKiB {
			err = errors.Join(err, errors.New("a daemon grew: "+figures))
		}
	}
	return err
}
