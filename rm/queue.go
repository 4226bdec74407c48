package rm

import (
	"slices"

	"github.com/bobbin-run/bobbin/rm/job"
	"github.com/bobbin-run/bobbin/rm/scheduler"
)

// queue keeps the cost of scheduling from growing with the jobs that only wait for room. Those stand in lines
// of jobs that the scheduler would treat alike, and only as many of a line bid as could be served.
// Every list here is oldest first.
type queue struct {
	last   int
	places map[*job.Job]*place
	// awake are the jobs that stand in no line.
	awake []*job.Job
	lines map[line][]*job.Job
}

type place struct {
	order int
	// line is nil for a job that is awake.
	line *line
}

type line struct {
	pool     string
	priority int
	size     scheduler.Size
}

func newQueue() queue { return queue{places: map[*job.Job]*place{}, lines: map[line][]*job.Job{}} }

func (q *queue) compare(a, b *job.Job) int { return q.places[a].order - q.places[b].order }

func (q *queue) with(jobs []*job.Job, j *job.Job) []*job.Job {
	at, _ := slices.BinarySearchFunc(jobs, j, q.compare)
	return slices.Insert(jobs, at, j)
}

// without shifts the older jobs, since those that leave are mostly the oldest.
func (q *queue) without(jobs []*job.Job, j *job.Job) []*job.Job {
	at, _ := slices.BinarySearchFunc(jobs, j, q.compare)
	copy(jobs[1:], jobs[:at])
	jobs[0] = nil
	return jobs[1:]
}

func (q *queue) add(j *job.Job) {
	q.last++
	q.places[j], q.awake = &place{order: q.last}, append(q.awake, j)
}

func (q *queue) remove(j *job.Job) {
	q.wake(j)
	q.awake = q.without(q.awake, j)
	delete(q.places, j)
}

// wake takes a job out of its line, because its demands may have changed.
func (q *queue) wake(j *job.Job) {
	p := q.places[j]
	if p.line == nil {
		return
	}
	if q.lines[*p.line] = q.without(q.lines[*p.line], j); len(q.lines[*p.line]) == 0 {
		delete(q.lines, *p.line)
	}
	p.line, q.awake = nil, q.with(q.awake, j)
}

// wakeAll has every job bid again, so that its reason for waiting follows the nodes.
func (q *queue) wakeAll(jobs []*job.Job) {
	if len(q.lines) == 0 {
		return
	}
	clear(q.lines)
	q.awake = slices.Clone(jobs)
	for _, p := range q.places {
		p.line = nil
	}
}

// bidders are the jobs that are awake and, of each line, as many as there is room for and one to reserve.
func (q *queue) bidders(nodes []scheduler.Node) []*job.Job {
	jobs := slices.Clone(q.awake)
	for l, waiting := range q.lines {
		count := 1
		for _, n := range nodes {
			if n.Away == "" {
				count += l.size.Times(n.Capacity.Minus(n.Used), len(waiting))
			}
		}
		jobs = append(jobs, waiting[:min(count, len(waiting))]...)
	}
	slices.SortFunc(jobs, q.compare)
	return jobs
}

// file puts a job in line or wakes it, by how its bid fared. It reports whether the job left a line
// without taking room, which those behind it must then be offered.
func (q *queue) file(j *job.Job, bid *scheduler.Job) (passed bool) {
	p := q.places[j]
	// A job that uses nothing has no say in its pool's share. A gang may be unable to reserve for its line.
	if len(bid.Demands) != 1 || bid.Used != (scheduler.Size{}) || !waitsForRoom(bid.Demands[0]) {
		passed = p.line != nil && !slices.ContainsFunc(bid.Demands, func(d *scheduler.Demand) bool { return len(d.Placed) > 0 })
		q.wake(j)
		return passed
	}
	if l := (line{bid.Pool, bid.Priority, bid.Demands[0].Size}); p.line == nil || *p.line != l {
		q.wake(j)
		p.line, q.awake, q.lines[l] = &l, q.without(q.awake, j), q.with(q.lines[l], j)
	}
	return false
}

func waitsForRoom(d *scheduler.Demand) bool {
	return d.Refusal.Full && len(d.Placed) == 0 && !d.Together
}
