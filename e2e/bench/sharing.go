package main

import (
	"fmt"
	"time"

	"github.com/bobbin-run/bobbin/api/units"
)

const sharingTasks = 16

// roomy lets all the tasks of a case start at once, whatever the host has.
var roomy = []string{"--cpus=16", "--memory=32GiB"}

func (b *bench) python(c *cluster, tasks int) func() error {
	return c.job("--archive", b.origin.fast+"env.tar.gz#env", fmt.Sprint("--tasks=", tasks), "--", "env/bin/python", "-c", "pass")
}

func (b *bench) sharedCold() error {
	c, err := b.prepare("env.tar.gz", roomy...)
	if err != nil {
		return err
	}
	var most traffic
	times, err := inTurns(b.runs, b.coldStart(c, b.size.touched), b.origin.watch(&most, b.python(c, sharingTasks)), b.python(c, 1))
	if err != nil {
		return err
	}
	extra := times[0] - times[1]
	b.report(row{
		work: "P1: 16 tasks share the environment, cold", ours: seconds(times[0]), peer: "one cold task: " + seconds(times[1]),
		ratio: fmt.Sprintf("%+.2f s", extra.Seconds()), goal: "within 0.5 s", met: extra <= 500*time.Millisecond,
	}, row{
		work: "P1: downloads", ours: fmt.Sprintf("%d, of %s", most.downloads, units.FormatBytes(int64(most.bytes))), goal: "one", met: most.downloads == 1,
	})
	return nil
}

func (b *bench) sharedWarm() error {
	c, err := b.prepare("env.tar.gz", roomy...)
	if err != nil {
		return err
	}
	job := b.python(c, sharingTasks)
	if err := job(); err != nil {
		return err
	}
	var most traffic
	tasks := fmt.Sprint("--tasks=", sharingTasks)
	// The job without a resource cannot start Python, so the last side tells the cache's cost from Python's.
	times, err := inTurns(2*b.runs, c.awaitIdle, b.origin.watch(&most, job), c.job(tasks, "--", "true"),
		c.job("--archive", b.origin.fast+"env.tar.gz#env", tasks, "--", "true"))
	if err != nil {
		return err
	}
	const peer = "`true` with no resource"
	b.report(
		growth("P2: the same job again, running `true`", times[2].Seconds(), times[1].Seconds(), "s", peer, 1.1),
		// A job with no resource cannot start this Python, so the goal cannot be tried with it.
		row{work: "P2: the same job again, starting Python", ours: fmt.Sprintf("%.4g s", times[0].Seconds())},
		row{work: "P2: body bytes", ours: fmt.Sprint(most.bytes), goal: "none", met: most.bytes == 0},
	)
	return nil
}
