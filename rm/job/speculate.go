package job

import (
	"slices"
	"time"

	"github.com/bobbin-run/bobbin/rm/scheduler"
)

// An attempt straggles when it will take slowFactor times as long as is typical, or has taken stuckFactor times.
const (
	slowFactor  = 1.5
	stuckFactor = 3
	// minStraggle keeps the jitter of a container's start from causing speculation.
	minStraggle = time.Second
	// speculativeShare of a stage's tasks may have a second attempt at once.
	speculativeShare = 0.1
)

// estimate is how long a running attempt will take in all, as far as can be told.
func (a *attempt) estimate(now time.Time) (elapsed, total time.Duration) {
	elapsed = now.Sub(a.Started.AsTime())
	if a.Progress > 0 {
		// The floor keeps the division from overflowing.
		return elapsed, time.Duration(float64(elapsed) / max(a.Progress, 0.001))
	}
	return elapsed, elapsed
}

// findStragglers compares attempts with the run times of finished siblings, and the progress of running ones.
func (j *Job) findStragglers(s *stage, claimed []*attempt) {
	s.stragglers = nil
	if !j.working() || s.pending() > 0 {
		return
	}
	attempts := slices.DeleteFunc(slices.Clone(claimed), func(a *attempt) bool { return a.task.stage != s || a.State != running })
	samples, known := slices.Clone(s.durations), int(s.counters.Succeeded)
	for _, a := range attempts {
		if _, total := a.estimate(j.env.Now); a.Progress > 0 {
			samples, known = append(samples, total), known+1
		}
	}
	if 2*known < int(s.spec.Tasks) {
		return
	}
	slices.Sort(samples)
	typical := samples[(len(samples)-1)/2]
	for _, a := range attempts {
		elapsed, total := a.estimate(j.env.Now)
		// A second attempt must be able to win.
		beatable := a.Progress == 0 || total-elapsed > typical
		alone := a.task.count((*attempt).live) == 1
		if alone && elapsed > minStraggle && (float64(total) > slowFactor*float64(typical) && beatable || elapsed > stuckFactor*typical) {
			s.stragglers = append(s.stragglers, a.task)
		}
	}
}

// speculation asks for a second attempt of each straggler, on another node.
func (j *Job) speculation(s *stage) *scheduler.Demand {
	s.stragglers = slices.DeleteFunc(s.stragglers, func(t *task) bool {
		return t.count((*attempt).live) != 1 || j.lastStraw(t) != nil || !j.canResend(t.newest())
	})
	room := max(1, int(speculativeShare*float64(s.spec.Tasks))) - (s.claimed - int(s.counters.Running))
	count := min(len(s.stragglers), room, s.parallelRoom())
	if count <= 0 {
		return nil
	}
	rest := s.stragglers
	return &scheduler.Demand{Size: s.size, Count: count, Spare: true, Waited: time.Hour, Next: func() (scheduler.Task, bool) {
		if len(rest) == 0 {
			return scheduler.Task{}, false
		}
		index := rest[0].index
		rest = rest[1:]
		return j.describe(s, index), true
	}}
}
