package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

const idleGoalMiB, taskGoalMiB = 40, 2.5

func (b *bench) footprint() error {
	c, err := b.startCluster("--cpus=1000", "--memory=1000GiB")
	if err != nil {
		return err
	}
	if err := b.reportIdleMemory(c, "before any work"); err != nil {
		return err
	}
	// One task starts what all share, such as the resident shim.
	if err := c.job("--", "true")(); err != nil {
		return err
	}
	if err := c.CheckIdle(); err != nil {
		return err
	}
	if err := b.reportIdleMemory(c, "after a task"); err != nil {
		return err
	}
	before, _ := c.proportionalKiB()
	tasks := b.size.containers
	if err := c.startSleepers(tasks); err != nil {
		return err
	}
	after, executors := c.proportionalKiB()
	if executors != tasks {
		return fmt.Errorf("found %d executors for %d tasks", executors, tasks)
	}
	b.report(atMost(fmt.Sprintf("P8: memory (PSS) of all daemons, shims and executors, for each of %d running tasks", tasks), (after-before)/tasks, taskGoalMiB))
	return nil
}

func (b *bench) reportIdleMemory(c *cluster, when string) error {
	pid, err := c.Pid("node-1")
	if err != nil {
		return err
	}
	// The agent first answers the manager and checks its host.
	time.Sleep(3 * time.Second)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	b.report(atMost("P8: an idle agent's resident memory, "+when, field(status, "VmRSS"), idleGoalMiB))
	return err
}

func atMost(work string, kib int, goalMiB float64) row {
	mib := float64(kib) / 1024
	return row{work: work, ours: fmt.Sprintf("%.1f MiB", mib), goal: fmt.Sprint(goalMiB, " MiB"), met: mib <= goalMiB}
}

// startSleepers returns once a job's tasks all run.
func (c *cluster) startSleepers(tasks int, flags ...string) error {
	if _, err := c.bobbin(slices.Concat([]string{"run", "--detach", fmt.Sprint("--tasks=", tasks)}, flags, []string{"--", "sleep", "3600"})...); err != nil {
		return err
	}
	return await(c.ctx, "the containers to start", func() (bool, error) {
		time.Sleep(200 * time.Millisecond)
		page, err := c.manager.Jobs.ListTasks(c.ctx, &v1.ListTasksRequest{Job: "last", PageSize: int32(tasks)})
		return len(page.GetTasks()) == tasks && !slices.ContainsFunc(page.Tasks, func(t *v1.Task) bool { return t.Attempts[0].Started == nil }), err
	})
}

// proportionalKiB sums all that the cluster runs, but for the tasks' own programs.
func (c *cluster) proportionalKiB() (kib, executors int) {
	outside := c.Pids()
	dirs, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, dir := range dirs {
		// A process that has ended reads as empty.
		status, _ := os.ReadFile(dir + "/status")
		if pid := field(status, "Pid"); !slices.Contains(outside, pid) {
			if !slices.Contains(outside, field(status, "PPid")) {
				continue
			}
			executors++
		}
		rollup, _ := os.ReadFile(dir + "/smaps_rollup")
		kib += field(rollup, "Pss")
	}
	return kib, executors
}

// field returns the number on a line of a file in /proc, or zero.
func field(file []byte, name string) int {
	_, rest, _ := bytes.Cut(file, []byte("\n"+name+":"))
	line, _, _ := bytes.Cut(rest, []byte("\n"))
	number, _ := strconv.Atoi(string(bytes.Trim(line, " \tkB")))
	return number
}
