package localizer

import (
	"cmp"
	"slices"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/id"
	"github.com/bobbin-run/bobbin/api/units"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// gangOf names an assignment's gang, or is empty. Older gangs sort first, in the same way on every node.
func gangOf(a *v1.Assignment) string {
	if !a.Gated {
		return ""
	}
	attempt, _ := id.ParseAttempt(a.Attempt)
	return a.Job + " " + attempt.Task.Stage
}

// isParked reports whether the request keeps its room until the rest of its gang is localized.
func (q *request) isParked() bool { return q.ready && q.gang != "" }

// parked lists the parked requests, those of the youngest gang last.
func (s *Service) parked() (parked []*request) {
	for _, q := range s.requests {
		if q.isParked() && len(q.wants) > 0 {
			parked = append(parked, q)
		}
	}
	slices.SortFunc(parked, func(a, b *request) int { return cmp.Or(cmp.Compare(a.gang, b.gang), cmp.Compare(a.name, b.name)) })
	return parked
}

func (s *Service) oldestLocalizingGang() (gang string) {
	for _, q := range s.localizing {
		if q.gang != "" && (gang == "" || q.gang < gang) {
			gang = q.gang
		}
	}
	return gang
}

// unpark fails a parked member, unless the gang that waits here is waiting for an older one.
// blocked is the request that is first in line for room.
func (s *Service) unpark(parked []*request, waiting string, blocked *request) {
	youngest := parked[len(parked)-1]
	why := failure.New(v1.Failure_ABORTED, "its gang gave its room in the cache to older work, and starts again")
	switch {
	case youngest.gang > waiting:
	case parked[0].gang < waiting:
		return
	case blocked.gang == waiting:
		why = failure.New(v1.Failure_NO_ROOM,
			"the resources of its gang's tasks on this node do not fit in the cache together (it holds %s): raise the agent's --cache-size",
			units.FormatBytes(s.limit()))
	}
	// Its launch may be under way, so it keeps its entries until Release.
	youngest.gang = ""
	s.emit(Failed{youngest.name, why})
}
