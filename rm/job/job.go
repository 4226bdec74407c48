// Package job is the core of one job: its stages, tasks and attempts, from submission to cleanup.
//
// It does no I/O. The job, its spec, its attempts and its pins are records. Tasks and stages are derived
// from those, so a task that has not started costs nothing, and Restore gives the same job again.
package job

import (
	"container/list"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bobbin-run/bobbin/api/id"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm/scheduler"
)

// Cluster is what a job may know of the nodes.
type Cluster interface {
	// Peer is nil for a node that is lost.
	Peer(node string) *v1.Peer
	Connected(node string) bool
	QueueAhead(node string) int
	Holders(cacheKey string) map[string]int64
	Nodes() []*scheduler.Node
	Usable() int
}

// Env is what all jobs share.
type Env struct {
	// Now is set before each call.
	Now      time.Time
	Machines Machines
	Cluster  Cluster
	// Token returns the token of a job's workers, or of one attempt of its driver, by the ID of either.
	Token func(name string, driver bool) string
	ports ports
}

// Output is what a job wants done: one of these, or a statemachine.Record.
type Output any

// Outputs.
type (
	// Send is a message for a node. If it is dropped, reconciliation makes up for it.
	Send struct {
		Node    string
		Message *v1.ManagerMessage
	}
	// Claim takes capacity on a node, in place of what the attempt took before.
	Claim struct {
		Node, Attempt  string
		Size           scheduler.Size
		Driver, Queued bool
	}
	// Vacate gives it back.
	Vacate struct{ Node, Attempt string }
	// Unblocked says that the job may have new demands.
	Unblocked struct{}
	// Changed wakes the job's watchers.
	Changed struct{ Job string }
	// AttemptEnded is for the log and the metrics.
	AttemptEnded struct {
		Job, Attempt, Node string
		State              v1.Attempt_State
		Failure            *v1.Failure
		Took               time.Duration
	}
)

// Job is one job.
type Job struct {
	env     *Env
	id      id.Job
	record  *v1.JobRecord
	summary *v1.Job
	spec    *v1.JobSpec

	stages []*stage
	byName map[string]*stage
	pins   map[string]*v1.PinRecord
	// claimed are the attempts that take capacity, oldest first.
	claimed list.List
	used    scheduler.Size
	// byNode has all attempts, oldest first.
	byNode map[string][]*attempt
	// nodes may have something of the job, and must confirm its cleanup.
	nodes map[string]bool
	// given has the nodes that were given work, and entrusted the credentials that it needed.
	given     map[string]bool
	entrusted map[entrustment]bool
	// faults counts the failures that each node is blamed for.
	faults  map[string]int
	renewed time.Time
	// token is that of its workers, once one was needed.
	token string

	journal
}

// New returns a job that was just submitted. Its spec is normalized, and is the job's from now on.
func New(env *Env, jobID id.Job, submission *v1.JobRecord, spec *v1.JobSpec) *Job {
	now := timestamppb.New(env.Now)
	submission.Since = now
	submission.Job = &v1.Job{
		Id: jobID.String(), Name: spec.Name, User: submission.User.Name, State: v1.Job_PENDING, Submitted: now,
		Pool: spec.Pool, Priority: spec.Priority, Open: spec.Open,
	}
	j := Restore(env, Saved{Job: submission, Spec: spec})
	j.unsaved = true
	j.saveSpec()
	j.index()
	return j
}

// ID returns the job's ID.
func (j *Job) ID() id.Job { return j.id }

// State returns the job's state.
func (j *Job) State() v1.Job_State { return j.summary.State }

// User returns the job's owner. The caller must not change it.
func (j *Job) User() *v1.User { return j.record.User }

// working reports whether the job's stages still run.
func (j *Job) working() bool { return j.State() == v1.Job_PENDING || j.State() == v1.Job_RUNNING }

// Decided reports whether the outcome is fixed.
func (j *Job) Decided() bool { return j.summary.Outcome != v1.Job_STATE_UNSPECIFIED }

func (j *Job) now() *timestamppb.Timestamp { return timestamppb.New(j.env.Now) }

// claimedAttempts is a copy, so that the caller may end them.
func (j *Job) claimedAttempts() []*attempt {
	attempts := make([]*attempt, 0, j.claimed.Len())
	for e := j.claimed.Front(); e != nil; e = e.Next() {
		attempts = append(attempts, e.Value.(*attempt))
	}
	return attempts
}

func (j *Job) attempt(name string) *attempt {
	parsed, ok := id.ParseAttempt(name)
	if t := j.task(parsed.Task); ok && t != nil && parsed.Number < len(t.attempts) {
		return t.attempts[parsed.Number]
	}
	return nil
}

func (j *Job) task(name id.Task) *task {
	if s := j.byName[name.Stage]; s != nil && name.Job == j.id {
		return s.tasks[name.Index]
	}
	return nil
}
