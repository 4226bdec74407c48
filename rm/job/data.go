package job

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/jobfile"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// maxReruns bounds how often a task is run again because its output was lost.
const maxReruns = 4

// keepsOutput is also true in an open job, where a consumer may come later.
func (j *Job) keepsOutput(s *stage) bool {
	return len(s.consumers) > 0 || j.spec.Open && s.kind == work
}

func (j *Job) uploadsOutput(s *stage) bool {
	return s.kind != publish && (len(s.consumers) == 0 || s.spec.Publish != nil || j.spec.Open)
}

// partitions is the number of tasks that split a stage's outputs between them, or zero.
func (s *stage) partitions() int32 {
	for _, e := range s.consumers {
		if e.input.Take == v1.StageInput_PARTITION {
			return e.to.spec.Tasks
		}
	}
	return 0
}

// producers are the committed attempts that a task reads through an edge.
func (e edge) producers(index int) (winners []*attempt) {
	first, end := 0, int(e.from.spec.Tasks)
	if e.byIndex() {
		first, end = index, index+1
	}
	for i := first; i < end; i++ {
		if winner := e.from.tasks[i].winner(); winner != nil {
			winners = append(winners, winner)
		}
	}
	return winners
}

// input is one resource for all that a task reads from a stage, fetched in one batch from each node.
func (j *Job) input(e edge, index int) (*v1.Resource, *v1.Input) {
	input := &v1.Input{Resource: "in/" + e.from.spec.Name}
	part := "all"
	if e.input.Take == v1.StageInput_PARTITION {
		input.Partition, part = new(int32(index)), "partition-"+strconv.Itoa(index)
	}
	// The source names the exact attempts, so an input that was cached before a rerun is never used after it.
	version, byNode := sha256.New(), map[string]*v1.Input_Location{}
	for _, producer := range e.producers(index) {
		if byNode[producer.Node] == nil {
			byNode[producer.Node] = &v1.Input_Location{Peer: j.env.Cluster.Peer(producer.Node)}
			input.Locations = append(input.Locations, byNode[producer.Node])
		}
		byNode[producer.Node].Attempts = append(byNode[producer.Node].Attempts, producer.Id)
		version.Write([]byte(producer.Id + "\n"))
	}
	return &v1.Resource{
		Name: input.Resource, Type: v1.Resource_INPUT, Visibility: v1.Resource_APPLICATION,
		Source: fmt.Sprintf("stage://%s/%s/%s/%x", j.id, e.from.spec.Name, part, version.Sum(nil)[:16]),
	}, input
}

func (j *Job) canResend(a *attempt) bool {
	t := a.task
	return t.hasInputs() && !slices.ContainsFunc(t.stage.upstream, func(e edge) bool {
		return e.input != nil && (!e.pipelined() && !e.from.complete() ||
			slices.ContainsFunc(e.producers(t.index), func(producer *attempt) bool { return producer.record.Lost }))
	})
}

// loseOutput only takes note. The producer runs again if and when a consumer needs it.
func (j *Job) loseOutput(a *attempt) {
	if a != nil && a == a.task.winner() && a.Output.GetOnNode() && !a.record.Lost {
		a.record.Lost = true
		a.task.stage.lost, a.task.stage.unneeded = append(a.task.stage.lost, a), false
		j.save(a)
	}
}

// reviveProducers reruns the producers of lost outputs that pending tasks need, and reports whether it did.
func (j *Job) reviveProducers(s *stage) (revived bool) {
	if s.unneeded || !slices.ContainsFunc(s.consumers, func(e edge) bool { return e.to.pending() > 0 }) {
		return false
	}
	s.unneeded = true
	s.lost = slices.DeleteFunc(s.lost, func(a *attempt) bool {
		needed := slices.ContainsFunc(s.consumers, func(e edge) bool {
			if consumer := e.to.tasks[a.task.index]; e.byIndex() && consumer != nil {
				return consumer.state == v1.Task_PENDING
			}
			return e.to.pending() > 0
		})
		if needed && !a.Withdrawn {
			j.withdraw(a, failure.New(v1.Failure_INPUT_LOST, "its output on node %s was lost", a.Node))
			revived = true
		}
		return a.Withdrawn
	})
	return revived
}

// needInputs is called when a stage gains a pending task, which may need an output that was lost.
func (s *stage) needInputs() {
	for _, e := range s.upstream {
		e.from.unneeded = false
	}
}

// withdraw takes a commit back, so that the task runs again.
func (j *Job) withdraw(a *attempt, why *v1.Failure) {
	t := a.task
	j.update(t, func() {
		a.Withdrawn, a.Failure = true, why
		losses := t.count(func(other *attempt) bool { return other.record.Lost && j.current(other) })
		a.record.Last = losses > maxReruns || t.stage.spec.AtMostOnce && why.Reason == v1.Failure_INPUT_LOST
	})
	j.save(a)
}

// checkRecomputed reruns the readers of an earlier output of a's task, if a's differs.
// After a retry, those may also be readers that did without, because the task's failure was tolerated.
func (j *Job) checkRecomputed(a *attempt) {
	t := a.task
	earlier := t.lastWithdrawn()
	if earlier == nil && j.record.Round == 0 || earlier != nil && earlier.Output.GetDigest() == a.Output.GetDigest() {
		return
	}
	j.outdateReaders(t, failure.New(v1.Failure_INPUT_LOST, "%s ran again, and its output differs from the one that this attempt read", j.taskID(t)))
}

// unread replaces the digest of a withdrawn output once no reader of it counts. Any new output differs from it.
const unread = "unread"

// dropAbandoned reruns the readers of withdrawn outputs that will not be made again, and reports whether there were any.
func (j *Job) dropAbandoned(s *stage) (dropped bool) {
	// A broken stage fails the job, and a retry may yet make the same output.
	if s.broken() {
		return false
	}
	abandoned := s.abandoned
	s.abandoned = nil
	for _, t := range abandoned {
		earlier := t.lastWithdrawn()
		if !t.givenUp() || earlier.Output.GetDigest() == unread {
			continue
		}
		earlier.Output = &v1.Output{Digest: unread, Bytes: earlier.Output.GetBytes(), Blob: earlier.Output.GetBlob()}
		j.save(earlier)
		j.outdateReaders(t, failure.New(v1.Failure_INPUT_LOST, "it read an output of %s that was lost, and was not made again", j.taskID(t)))
		dropped = true
	}
	return dropped
}

func (t *task) lastWithdrawn() *attempt {
	return t.find(func(a *attempt) bool { return a.Withdrawn })
}

func (t *task) givenUp() bool { return t.state == v1.Task_FAILED || t.state == v1.Task_RELEASED }

// outdateReaders takes back all that has read or published a task's output.
func (j *Job) outdateReaders(t *task, why *v1.Failure) {
	outdate := func(reader *task) {
		for _, attempt := range reader.attempts {
			j.stop(attempt, why)
		}
		if winner := reader.winner(); winner != nil {
			j.withdraw(winner, why)
		}
	}
	for _, e := range t.stage.consumers {
		if e.byIndex() {
			outdate(e.to.task(t.index))
		} else if e.to.counters.Running+e.to.counters.Succeeded > 0 {
			e.to.eachTask(outdate)
		}
	}
	if spec := t.stage.spec; spec.Publish != nil {
		if copiers := j.byName[spec.Name+jobfile.PublishSuffix]; !jobfile.PublishesPerTask(spec) {
			copiers.eachTask(outdate)
		} else if copier := copiers.tasks[t.index]; copier != nil {
			outdate(copier)
		}
	}
}

// publication lists the outputs that a publish stage copies.
func (j *Job) publication(a *attempt, target *v1.Publish) *v1.Publication {
	// An attempt that the target refused has written nothing there.
	interrupted := a.task.find(func(earlier *attempt) bool {
		return earlier != a && earlier.Started != nil && earlier.Failure.GetReason() != v1.Failure_BAD_SOURCE
	})
	p := &v1.Publication{Target: target, Resumed: interrupted != nil}
	if published := a.task.stage.published; jobfile.PublishesPerTask(published.spec) {
		winner := published.tasks[a.task.index].winner()
		if winner == nil {
			return &v1.Publication{Skip: true}
		}
		// An attempt that came before the task's first output has written nothing.
		p.Resumed = p.Resumed && winner.task.find(func(made *attempt) bool {
			return made.State == succeeded && !made.Finished.AsTime().After(interrupted.Assigned.AsTime())
		}) != nil
		p.Parts = []*v1.Publication_Part{{Whole: true, Blob: winner.Output.GetBlob()}}
		return p
	}
	a.task.stage.published.eachTask(func(t *task) {
		if winner := t.winner(); winner != nil && winner.Output.GetBlob() != nil {
			p.Parts = append(p.Parts, &v1.Publication_Part{Index: int32(t.index), Blob: winner.Output.Blob})
		}
	})
	return p
}
