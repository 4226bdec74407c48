package main

import (
	"fmt"
	"runtime"
	"time"
)

// reusedTasks runs one task at a time on each core, and then more, on both sides.
func (b *bench) reusedTasks() error {
	c, err := b.startCluster(roomy...)
	if err != nil {
		return err
	}
	count := 100 * b.size.containers
	rate := func(d time.Duration) string { return fmt.Sprintf("%.0f/s", float64(count)/d.Seconds()) }
	for _, parallel := range []int{runtime.NumCPU(), 3 * runtime.NumCPU()} {
		ours := c.job("--reuse", fmt.Sprint("--tasks=", count), fmt.Sprint("--parallel=", parallel), "--", "true")
		xargs := func() error {
			return shell(b.ctx, b.dir, `seq "$1" | xargs -P "$2" -n 1 true`, fmt.Sprint(count), fmt.Sprint(parallel))
		}
		times, err := inTurns(b.runs, c.awaitIdle, ours, xargs)
		if err != nil {
			return err
		}
		r := speedup(fmt.Sprintf("P7: %d tasks with `reuse`, %d at a time", count, parallel), times[0], times[1], "", 0.5)
		r.ours, r.peer = rate(times[0]), "`xargs`: "+rate(times[1])
		b.report(r)
	}
	return nil
}
