package job

import (
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/statemachine"
)

type jobTrigger string

const (
	assign         jobTrigger = "Assign"
	conclude       jobTrigger = "Conclude"
	cleanSucceeded jobTrigger = "CleanedAfterSuccess"
	cleanFailed    jobTrigger = "CleanedAfterFailure"
	cleanCancelled jobTrigger = "CleanedAfterCancel"
	retry          jobTrigger = "Retry"
)

type jobAction func(*Job)

var (
	jobRow    = statemachine.Row[v1.Job_State, jobTrigger, jobAction]
	jobIgnore = statemachine.Ignore[v1.Job_State, jobTrigger, jobAction]

	notFinishing = []v1.Job_State{v1.Job_PENDING, v1.Job_RUNNING, v1.Job_SUCCEEDED, v1.Job_FAILED, v1.Job_CANCELLED}
)

var jobTable = statemachine.NewTable(v1.Job_PENDING,
	jobRow(v1.Job_PENDING, assign, v1.Job_RUNNING, (*Job).noteStart),
	jobRow(v1.Job_PENDING, conclude, v1.Job_FINISHING, (*Job).abortAttempts),
	jobRow(v1.Job_RUNNING, conclude, v1.Job_FINISHING, (*Job).abortAttempts),
	jobRow(v1.Job_FINISHING, cleanSucceeded, v1.Job_SUCCEEDED, (*Job).noteEnd),
	jobRow(v1.Job_FINISHING, cleanFailed, v1.Job_FAILED, (*Job).noteEnd),
	jobRow(v1.Job_FINISHING, cleanCancelled, v1.Job_CANCELLED, (*Job).noteEnd),
	jobRow(v1.Job_FAILED, retry, v1.Job_PENDING, (*Job).beginRound),
	jobRow(v1.Job_CANCELLED, retry, v1.Job_PENDING, (*Job).beginRound),

	jobIgnore(assign, "it has already started", v1.Job_RUNNING, v1.Job_FINISHING, v1.Job_SUCCEEDED, v1.Job_FAILED, v1.Job_CANCELLED),
	jobIgnore(conclude, "the first conclusion stands", v1.Job_FINISHING, v1.Job_SUCCEEDED, v1.Job_FAILED, v1.Job_CANCELLED),
	jobIgnore(cleanSucceeded, "it is not finishing", notFinishing...),
	jobIgnore(cleanFailed, "it is not finishing", notFinishing...),
	jobIgnore(cleanCancelled, "it is not finishing", notFinishing...),
	jobIgnore(retry, "it has not ended, or has nothing to redo", v1.Job_PENDING, v1.Job_RUNNING, v1.Job_FINISHING, v1.Job_SUCCEEDED),
)

type attemptTrigger string

const (
	localize attemptTrigger = "Localize"
	run      attemptTrigger = "Run"
	exit     attemptTrigger = "Exit"
	commit   attemptTrigger = "Commit"
	fail     attemptTrigger = "Fail"
	kill     attemptTrigger = "Kill"
)

type attemptAction func(*Job, *attempt)

const (
	assigned      = v1.Attempt_ASSIGNED
	localizing    = v1.Attempt_LOCALIZING
	running       = v1.Attempt_RUNNING
	commitPending = v1.Attempt_COMMIT_PENDING
	succeeded     = v1.Attempt_SUCCEEDED
	failed        = v1.Attempt_FAILED
	killed        = v1.Attempt_KILLED
)

var (
	row    = statemachine.Row[v1.Attempt_State, attemptTrigger, attemptAction]
	ignore = statemachine.Ignore[v1.Attempt_State, attemptTrigger, attemptAction]
)

// A report implies the phases before it, so the rows need not skip states.
var attemptTable = statemachine.NewTable(assigned,
	row(assigned, localize, localizing, (*Job).noteProgress),
	row(localizing, run, running, (*Job).noteRunning),
	row(running, exit, commitPending, (*Job).noteProgress),
	row(commitPending, commit, succeeded, (*Job).noteSuccess),

	row(assigned, fail, failed, (*Job).charge),
	row(localizing, fail, failed, (*Job).charge),
	row(running, fail, failed, (*Job).charge),
	row(commitPending, fail, failed, (*Job).charge),

	row(assigned, kill, killed, (*Job).noteFinished),
	row(localizing, kill, killed, (*Job).noteFinished),
	row(running, kill, killed, (*Job).noteFinished),
	row(commitPending, kill, killed, (*Job).noteFinished),

	ignore(localize, "attempts only move forward", localizing, running, commitPending, succeeded, failed, killed),
	ignore(run, "attempts only move forward, a step at a time", assigned, running, commitPending, succeeded, failed, killed),
	ignore(exit, "attempts only move forward, a step at a time", assigned, localizing, commitPending, succeeded, failed, killed),
	ignore(commit, "it has not exited", assigned, localizing, running),
	ignore(commit, "the notice is late or repeated", succeeded, failed, killed),
	ignore(fail, "the notice is late or repeated", succeeded, failed, killed),
	ignore(kill, "it has already ended", succeeded, failed, killed),
)

// Diagram draws the job machine in Mermaid.
func Diagram() string { return jobTable.Mermaid() }

// AttemptDiagram draws the attempt machine in Mermaid.
func AttemptDiagram() string { return attemptTable.Mermaid() }

// Machines run the tables for all jobs of one goroutine.
type Machines struct {
	job     *statemachine.Machine[v1.Job_State, jobTrigger, jobAction]
	attempt *statemachine.Machine[v1.Attempt_State, attemptTrigger, attemptAction]
}

// NewMachines returns machines for one goroutine.
func NewMachines() Machines { return Machines{jobTable.NewMachine(), attemptTable.NewMachine()} }

func (j *Job) fire(t jobTrigger) bool {
	act, handled := j.env.Machines.job.Fire(&j.summary.State, t)
	if handled {
		j.unsaved = true
		j.touch()
		act(j)
	}
	return handled
}

func (j *Job) fireAttempt(a *attempt, t attemptTrigger) {
	if act, handled := j.env.Machines.attempt.Fire(&a.State, t); handled {
		act(j, a)
	}
}
