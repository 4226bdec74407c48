package job

import (
	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm/refusal"
)

// Cancel ends the job, as FAILED if asFailure is set. Only then does it also give up on a cleanup task.
func (j *Job) Cancel(by string, asFailure bool) {
	if !asFailure {
		j.conclude(v1.Job_CANCELLED, failure.New(v1.Failure_CANCELLED, "cancelled by %s", by), nil)
		return
	}
	f := failure.New(v1.Failure_FAILED_BY_USER, "%s stopped it with `cancel --fail`", by)
	if j.working() {
		j.conclude(v1.Job_FAILED, f, nil)
	} else if !j.Decided() {
		if j.record.Verdict == v1.Job_SUCCEEDED {
			j.setVerdict(v1.Job_FAILED, f, nil)
		}
		j.abortAttempts()
		j.decide(nil)
	}
}

// CancelAttempt ends one attempt. Its task runs again, at the cost of an attempt if asFailure is set.
func (j *Job) CancelAttempt(name, by string, asFailure bool) error {
	a := j.attempt(name)
	switch {
	case a == nil:
		return refusal.NotFoundf("%s has no attempt %s: see `bobbin status %d`", j.id, name, j.id.Number)
	case asFailure:
		j.stop(a, failure.New(v1.Failure_FAILED_BY_USER, "%s stopped it with `cancel --fail`", by))
	default:
		j.stop(a, failure.New(v1.Failure_CANCELLED, "cancelled by %s", by))
	}
	return nil
}

// Retry reopens a job that did not succeed, with the user's credentials as they are now.
func (j *Job) Retry(credentials []*v1.Credential) error {
	if j.spec.Open {
		return refusal.WrongStatef("%s was an open job, whose tasks only its client knows: submit it again", j.id)
	}
	if !j.fire(retry) {
		return refusal.WrongStatef("%s has succeeded: only a failed or cancelled job can be retried", j.id)
	}
	j.record.Credentials = credentials
	return nil
}

func (j *Job) beginRound() {
	j.record.Round++
	j.record.Since, j.record.Verdict = j.now(), v1.Job_STATE_UNSPECIFIED
	j.summary.Outcome, j.summary.Failure, j.summary.FailedAttempt, j.summary.ExitCode, j.summary.Finished = 0, nil, "", 0, nil
	j.summary.Hint = ""
	clear(j.faults)
	j.index()
	// A cleanup may have undone the setup.
	undone := j.stageOfKind(cleanup) != nil
	for _, s := range j.stages {
		s.charged = 0
		s.eachTask(func(t *task) {
			winner := t.winner()
			if winner != nil && (s.kind == cleanup || s.kind == setup && undone) {
				j.withdraw(winner, failure.New(v1.Failure_ABORTED, "the job was retried"))
			}
			// The nodes removed their outputs when the job ended.
			j.loseOutput(winner)
			j.refresh(t)
		})
	}
}
