package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/bbolt"
)

const nodes = 3

// Each reducer checks that it has a file from every mapper, and the first prints its number of mounts.
const shuffleJob = `stages:
  - name: m
    tasks: %[1]d
    command: 'for i in $(seq 0 $((BOBBIN_PARTITIONS - 1))); do echo $i >out/$i; done'
  - name: r
    tasks: %[1]d
    inputs: [{stage: m, take: partition}]
    command: 'set -- in/m/*/*; [ $# = %[1]d ] && { [ $BOBBIN_TASK_INDEX != 0 ] || wc -l </proc/self/mountinfo; }'
`

type shuffleCost struct{ seconds, records, mounts float64 }

func (b *bench) shuffle() error {
	const factor = 4
	width := b.size.shuffle
	small, err := b.shuffleOf(width / factor)
	if err != nil {
		return err
	}
	large, err := b.shuffleOf(width)
	if err != nil {
		return err
	}
	work, peer := fmt.Sprintf("shuffle of %d x %[1]d: ", width), fmt.Sprintf("%d x %[1]d", width/factor)
	b.report(
		growth(work+"time (one run)", large.seconds, small.seconds, "s", peer, 0),
		growth(work+"the manager's records", large.records, small.records, "records", peer, factor),
		growth(work+"a reducer's mounts", large.mounts, small.mounts, "mounts", peer, 1),
	)
	return nil
}

func (b *bench) shuffleOf(width int) (cost shuffleCost, err error) {
	c, err := b.startCluster(fmt.Sprint("--nodes=", nodes))
	if err != nil {
		return cost, err
	}
	file := filepath.Join(b.dir, "shuffle.yaml")
	if err := os.WriteFile(file, fmt.Appendf(nil, shuffleJob, width), 0o644); err != nil {
		return cost, err
	}
	start := time.Now()
	if _, err := c.bobbin("submit", file, "--wait"); err != nil {
		return cost, err
	}
	cost.seconds = time.Since(start).Seconds()
	printed, err := c.bobbin("logs", "last")
	if err := cmp.Or(err, c.awaitIdle()); err != nil {
		return cost, err
	}
	if cost.mounts, err = strconv.ParseFloat(strings.TrimSpace(printed), 64); err != nil {
		return cost, err
	}
	cost.records, err = b.countRecords(filepath.Join(c.Dir, "manager", "state.db"))
	return cost, err
}

// countRecords reads a copy, since the idle manager still holds the store's lock.
func (b *bench) countRecords(store string) (count float64, err error) {
	if err := shell(b.ctx, b.dir, `cp "$1" copy.db`, store); err != nil {
		return 0, err
	}
	db, err := bbolt.Open(filepath.Join(b.dir, "copy.db"), 0o600, &bbolt.Options{ReadOnly: true})
	if err != nil {
		return 0, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		return tx.ForEach(func(_ []byte, bucket *bbolt.Bucket) error {
			count += float64(bucket.Stats().KeyN)
			return nil
		})
	})
	return count, err
}

func (b *bench) locality() error {
	c, err := b.prepare("splits", append([]string{fmt.Sprint("--nodes=", nodes)}, roomy...)...)
	if err != nil {
		return err
	}
	tasks := b.size.splits
	// Blocks from the last node to the first, which neither spreading nor packing would hit by chance.
	home := func(task int) string { return fmt.Sprint("node-", nodes-task*nodes/tasks) }
	for task := range tasks {
		if _, err := c.bobbin("cache", "warm", "--node", home(task), "--file", fmt.Sprint(b.origin.fast, "splits/", task)); err != nil {
			return err
		}
	}
	printed, err := c.bobbin("run", fmt.Sprint("--tasks=", tasks), "--file", b.origin.fast+"splits/{index}#split",
		"--", "sh", "-c", "echo task $BOBBIN_TASK_INDEX on $BOBBIN_NODE")
	if err != nil {
		return err
	}
	local := 0
	for task := range tasks {
		local += strings.Count(printed, fmt.Sprintf("task %d on %s\n", task, home(task)))
	}
	b.report(row{
		work: "tasks that land on the node that has their input", ours: fmt.Sprintf("%d%% (%d of %d)", 100*local/tasks, local, tasks),
		peer: fmt.Sprintf("chance: %d%%", 100/nodes), goal: "95%", met: 100*local >= 95*tasks,
	})
	return nil
}
