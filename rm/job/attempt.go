package job

import (
	"container/list"
	"time"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

const (
	// faultsToAvoid is how many failures make a job avoid a node.
	faultsToAvoid = 3
	// maxDurations is plenty for a median.
	maxDurations = 1000
)

type attempt struct {
	*v1.Attempt
	record *v1.AttemptRecord
	task   *task
	// claim is its place among the job's claimed attempts.
	claim    *list.Element
	revision int64
	unsaved  bool
	// active is when it last showed a sign of life.
	active time.Time
	// gated is set while it is localized and waits for its gang, and waved once it was told to go on.
	gated, waved bool
	seating
}

func (a *attempt) live() bool { return !a.State.Ended() }

// adopt adds a new or restored attempt to its task.
func (j *Job) adopt(t *task, record *v1.AttemptRecord) *attempt {
	a := &attempt{Attempt: record.Attempt, record: record, task: t, active: j.env.Now}
	t.attempts, j.byNode[a.Node] = append(t.attempts, a), append(j.byNode[a.Node], a)
	j.touchAttempt(a)
	s := t.stage
	if assigned := a.Assigned.AsTime(); s.started.IsZero() || assigned.Before(s.started) {
		s.started = assigned
	}
	if !a.live() {
		j.account(a)
	}
	if a.record.Lost && !a.Withdrawn {
		s.lost = append(s.lost, a)
	}
	if j.current(a) && !j.State().Ended() {
		j.Join(a.Node)
		j.given[a.Node] = true
	}
	if a.live() || a.Stopping {
		a.claim = j.claimed.PushBack(a)
		s.claimed++
		j.env.ports.take(a)
		j.enterLane(a)
	}
	return a
}

// account notes what follows from an attempt that has ended.
func (j *Job) account(a *attempt) {
	s := a.task.stage
	if finished := a.Finished.AsTime(); finished.After(s.finished) {
		s.finished = finished
	}
	if a.State == succeeded && len(s.durations) < maxDurations {
		s.durations = append(s.durations, a.Finished.AsTime().Sub(a.Started.AsTime()))
	}
	if a.State != failed || !j.current(a) {
		return
	}
	if s.charged++; failure.Of(a.Failure).BlamesNode {
		j.faults[a.Node]++
	}
}

func (j *Job) vacate(a *attempt) {
	if a.claim == nil {
		return
	}
	j.claimed.Remove(a.claim)
	j.leaveLane(a)
	a.task.stage.claimed--
	a.claim, a.Stopping = nil, false
	j.env.ports.release(a)
	j.emit(Vacate{a.Node, a.Id})
	j.save(a)
}

// Report takes in a node's word on an attempt. It returns false if the job wants nothing of that attempt there.
func (j *Job) Report(node string, report *v1.Report) (wanted bool) {
	a := j.attempt(report.Attempt)
	if a == nil {
		return j.isPrefetch(report.Attempt)
	}
	if a.Node != node || a.claim == nil {
		return false
	}
	j.followSeats(a, report)
	if report.Phase == v1.Report_DONE {
		j.finish(a, report)
		j.openGate(a.task.stage)
	} else if a.live() {
		j.update(a.task, func() { j.progress(a, report) })
		if a.gated || report.Phase >= v1.Report_RUNNING {
			j.openGate(a.task.stage)
		}
	}
	return a.live()
}

func (j *Job) progress(a *attempt, report *v1.Report) {
	a.Resources, a.Progress, a.active = report.Resources, report.Progress, j.env.Now
	a.gated, a.waved = report.Phase == v1.Report_LOCALIZED && a.task.stage.spec.Gang, false
	a.task.stage.atGate = a.task.stage.atGate || a.gated
	j.touchAttempt(a)
	j.fireAttempt(a, localize)
	succeeded := report.Phase == v1.Report_DONE && report.Failure == nil
	ran := report.Failure.GetExitCode() != 0 || report.Stdout != nil || report.Stderr != nil
	started := report.Phase == v1.Report_RUNNING || report.Phase == v1.Report_COMMITTING || succeeded || ran
	if a.Localized == nil && (started || report.Phase == v1.Report_LOCALIZED) {
		if a.Localized = a.Assigned; len(a.Resources) > 0 {
			a.Localized = j.now()
		}
		j.unhurried = append(j.unhurried, a)
		j.countLeader(a)
	}
	if started {
		j.fireAttempt(a, run)
	}
	if report.Phase == v1.Report_COMMITTING || succeeded {
		j.fireAttempt(a, exit)
	}
}

// finish takes the result of an attempt, or only the logs of one that the manager has already ended.
func (j *Job) finish(a *attempt, report *v1.Report) {
	t, wasLive := a.task, a.live()
	j.update(t, func() {
		if a.Stdout, a.Stderr, a.Usage = report.Stdout, report.Stderr, report.Usage; !wasLive {
			if a.State == failed {
				a.Output = report.Output
			}
			return
		}
		j.progress(a, report)
		if a.Output = report.Output; report.Failure == nil {
			j.fireAttempt(a, commit)
		} else {
			j.endWith(a, report.Failure)
		}
	})
	j.vacate(a)
	switch {
	case wasLive && a.State == succeeded:
		for _, rival := range t.attempts {
			j.stop(rival, failure.New(v1.Failure_ABORTED, "%s finished first", a.Id))
		}
		j.checkRecomputed(a)
	case wasLive:
		for _, name := range report.Failure.LostAttempts {
			if producer := j.attempt(name); producer != nil && t.reads(producer.task) {
				j.loseOutput(producer)
			}
		}
	}
}

func (j *Job) endWith(a *attempt, f *v1.Failure) {
	if f.Reason == v1.Failure_TAKEN_BACK && a.Started != nil {
		f = failure.New(v1.Failure_NODE_LOST, "node %s no longer has it", a.Node)
	}
	a.Failure = f
	// A node reports a lost input before the launch, but what the manager stops for one may have run.
	mayHaveRun := f.Reason == v1.Failure_NODE_LOST || f.Reason == v1.Failure_INPUT_LOST && a.Stopping
	lostForGood := a.task.stage.spec.AtMostOnce && mayHaveRun
	if f.Reason == v1.Failure_NODE_LOST && j.losses(a.task) >= maxLosses {
		a.Failure = failure.New(f.Reason, "%s; it was lost %d times, so it may be the cause: see the nodes' logs, then `bobbin retry`", f.Message, maxLosses)
		lostForGood = true
	}
	if failure.Of(f).Free && !lostForGood {
		j.fireAttempt(a, kill)
	} else {
		j.fireAttempt(a, fail)
	}
}

// stop ends an attempt at the manager's will. It keeps its capacity until its node confirms.
func (j *Job) stop(a *attempt, f *v1.Failure) {
	if a.live() {
		a.Stopping = true
		j.update(a.task, func() { j.endWith(a, f) })
		j.send(a.Node, &v1.ManagerMessage{Kind: &v1.ManagerMessage_Kill{Kill: a.Id}})
	}
}

// abandon ends an attempt of which nothing more will be heard.
func (j *Job) abandon(a *attempt, f *v1.Failure) {
	if a.live() {
		j.update(a.task, func() { j.endWith(a, f) })
	}
	j.vacate(a)
}

func (j *Job) noteProgress(a *attempt) { j.touchAttempt(a) }

// noteRunning is in no hurry to save: after a restart, the node says it again.
func (j *Job) noteRunning(a *attempt) {
	a.Started = j.now()
	j.unblocked = j.unblocked || a.task.stage.kind == driver
	j.unhurried = append(j.unhurried, a)
}

func (j *Job) noteSuccess(a *attempt) {
	a.Progress = 1
	a.task.stage.notePace(j.env.Now.Sub(a.Started.AsTime()))
	j.noteFinished(a)
}

func (j *Job) noteFinished(a *attempt) {
	a.Finished, a.gated = j.now(), false
	j.dequeue(a)
	j.countLeader(a)
	j.account(a)
	j.save(a)
	if !a.takenBack() {
		j.emit(AttemptEnded{j.summary.Id, a.Id, a.Node, a.State, a.Failure, max(j.env.Now.Sub(a.Assigned.AsTime()), 0)})
	}
}

func (j *Job) charge(a *attempt) {
	j.noteFinished(a)
	meaning := failure.Of(a.Failure)
	a.record.Last = j.failures(a.task) >= int(a.task.stage.spec.Attempts) || meaning.Final || meaning.Free
}

// failures are those of this round that count against a task or, since a gang retries as one, against its stage.
func (j *Job) failures(t *task) int {
	if t.stage.spec.Gang {
		return t.stage.charged
	}
	return t.count(func(a *attempt) bool { return a.State == failed && j.current(a) })
}

// Missing says that a node that has just connected does not have an attempt that it was given.
func (j *Job) Missing(name string) {
	a := j.attempt(name)
	// A node saves its intent before a launch, and keeps the result until it is acknowledged: this one never ran.
	if (a.State == assigned || a.State == localizing) && j.canResend(a) {
		a.gated = false
		j.start(a)
	} else if a.State == assigned || a.State == localizing {
		j.abandon(a, failure.New(v1.Failure_INPUT_LOST, "its inputs were lost before it started"))
	} else {
		j.abandon(a, failure.New(v1.Failure_NODE_LOST, "node %s no longer has it", a.Node))
	}
}
