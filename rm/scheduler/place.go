package scheduler

import (
	"cmp"
	"slices"
	"time"
)

const (
	// lookahead is how many tasks of a demand are tried for one whose inputs are on a free node.
	lookahead = 256
	// maxWait is how long a task waits for a node that has its inputs, and again for its rack.
	maxWait = 3 * time.Second
	// negligible waits are skipped: such inputs are quicker to fetch than a container is to start.
	negligible = 50 * time.Millisecond
	// fetchRate, a gigabit link, turns bytes into the wait that they are worth.
	fetchRate = 100 << 20
)

// slot is one node during one call.
type slot struct {
	Node
	// reserved is kept free for blocked demands.
	reserved Size
}

func (n *slot) free() Size { return n.Capacity.Minus(n.Used).Minus(n.reserved) }

// couldTake reports whether waiting for the node can help.
func (n *slot) couldTake(size Size) bool {
	return n.Away == "" && size.Fits(n.Capacity.Minus(n.Standing))
}

type cluster struct {
	nodes  []*slot
	total  Size
	usable int
	// full has the refusals of the sizes that no node has room for, which spares a long queue the search.
	full map[Size]Refusal
}

func newCluster(nodes []Node) *cluster {
	c := &cluster{full: map[Size]Refusal{}}
	for _, node := range nodes {
		c.nodes = append(c.nodes, &slot{Node: node})
		if node.Away == "" {
			c.total = c.total.Plus(node.Capacity)
			c.usable++
		}
	}
	return c
}

// search is one demand during one call.
type search struct {
	*Demand
	job *contender
	// window are the tasks that were pulled and not placed.
	window  []Task
	drained bool
}

func (s *search) task(i int) (Task, bool) {
	for len(s.window) <= i && !s.drained {
		if task, ok := s.Next(); ok {
			s.window = append(s.window, task)
		} else {
			s.drained = true
		}
	}
	if i >= len(s.window) {
		return Task{}, false
	}
	return s.window[i], true
}

func (s *search) exhausted() bool { return s.drained && len(s.window) == 0 }

func (s *search) needed() int {
	if s.Together {
		return s.Count
	}
	return 1
}

// place adds to Placed or sets Refusal. It reports whether it was refused for lack of room.
func (s *search) place(c *cluster) (short bool) {
	if limit := s.job.MaxCPUMillis; limit > 0 && s.job.used.CPUMillis+int64(s.needed())*s.Size.CPUMillis > limit {
		s.Refusal.Reason = "the job is at its max_cpus"
		return false
	}
	if refusal, full := c.full[s.Size]; full && s.Unfit == nil {
		s.Refusal = refusal
		return true
	}
	if s.Unfit == nil && !slices.ContainsFunc(c.nodes, func(n *slot) bool { return n.Away == "" && s.Size.Fits(n.free()) }) {
		s.Refusal = refuse(c, s.Size, func(*slot) string { return "" })
		s.Refusal.Full = true
		c.full[s.Size] = s.Refusal
		return true
	}
	if s.Together {
		return !s.placeGang(c)
	}
	return s.placeOne(c)
}

// placeOne prefers a task that loses nothing by starting now to one that has waited long enough.
func (s *search) placeOne(c *cluster) (short bool) {
	if !slices.ContainsFunc(c.nodes, func(n *slot) bool { return n.Away == "" && s.Size.Fits(n.free()) && s.unfit(n) == "" }) {
		s.Refusal = refuse(c, s.Size, s.unfit)
		return true
	}
	chosen, forLocality := -1, false
	var target *slot
	for i := range lookahead {
		task, ok := s.task(i)
		if !ok {
			break
		}
		node, wait := s.choose(c, task)
		forLocality = forLocality || node != nil && wait > 0
		if node != nil && (wait == 0 || chosen < 0 && wait <= s.Waited+negligible) {
			if chosen, target = i, node; wait == 0 {
				break
			}
		}
	}
	switch {
	case chosen >= 0:
		s.take(s.window[chosen], target)
		s.window = slices.Delete(s.window, chosen, chosen+1)
	case forLocality:
		s.Refusal = Refusal{Reason: "waiting a moment for a node that has its inputs", ForLocality: true}
	case len(s.window) > 0:
		s.Refusal = refuse(c, s.Size, s.objections(c, s.window[0]))
		return true
	}
	return false
}

func (s *search) take(task Task, node *slot) {
	node.Used = node.Used.Plus(s.Size)
	s.Placed = append(s.Placed, Placement{task.Index, node.Name})
}

func (s *search) placeGang(c *cluster) (placed bool) {
	room := 0
	for _, n := range c.nodes {
		if n.Away == "" && s.unfit(n) == "" {
			room += s.Size.Times(n.free(), s.Count)
		}
	}
	if room < s.Count {
		s.Refusal = refuseGang(s.Count, room)
		return false
	}
	var taken []*slot
	for i := range s.Count {
		task, _ := s.task(i)
		node, _ := s.choose(c, task)
		if node == nil {
			// Members must start together, so they take a node that they would rather avoid before they wait.
			at := slices.IndexFunc(c.nodes, func(n *slot) bool { return n.Away == "" && s.Size.Fits(n.free()) && s.firm(task, n) == "" })
			if at < 0 {
				for _, n := range taken {
					n.Used = n.Used.Minus(s.Size)
				}
				s.Placed, s.Refusal = nil, refuse(c, s.Size, s.objections(c, task))
				return false
			}
			node = c.nodes[at]
		}
		s.take(task, node)
		taken = append(taken, node)
	}
	return true
}

func (s *search) unfit(n *slot) string {
	if s.Unfit == nil {
		return ""
	}
	return s.Unfit(&n.Node)
}

// firm returns what keeps a task off a node even if there is no other.
func (s *search) firm(task Task, n *slot) string {
	switch {
	case task.Only != "" && task.Only != n.Name:
		return "the task is for node " + task.Only
	case n.Name == task.Never:
		return "the task already runs there"
	}
	return s.unfit(n)
}

// objections returns what keeps a task off each node, other than room.
func (s *search) objections(c *cluster, task Task) func(*slot) string {
	firm := func(n *slot) string { return s.firm(task, n) }
	all := func(n *slot) string {
		switch {
		case slices.Contains(s.job.avoid, n.Name):
			return "the job failed there too often"
		case slices.Contains(task.Shun, n.Name):
			return "the task failed there"
		}
		return firm(n)
	}
	if slices.ContainsFunc(c.nodes, func(n *slot) bool { return n.couldTake(s.Size) && all(n) == "" }) {
		return all
	}
	return firm
}

// choose returns the best node that has room, and how long a better one that has none is worth waiting for.
func (s *search) choose(c *cluster, task Task) (best *slot, wait time.Duration) {
	objection := s.objections(c, task)
	var mostHeld int64
	inRack := map[string]int64{}
	for _, n := range c.nodes {
		if held := task.Held[n.Name]; held > 0 && n.couldTake(s.Size) && objection(n) == "" {
			mostHeld = max(mostHeld, held)
			if n.Rack != "" {
				inRack[n.Rack] = max(inRack[n.Rack], held)
			}
		}
	}
	better := func(a, b *slot) bool {
		load := cmp.Compare(b.Used.Share(b.Capacity), a.Used.Share(a.Capacity))
		if s.job.Pack {
			load = -load
		}
		return cmp.Or(cmp.Compare(task.Held[a.Name], task.Held[b.Name]), cmp.Compare(inRack[a.Rack], inRack[b.Rack]), load) > 0
	}
	for _, n := range c.nodes {
		if n.Away == "" && s.Size.Fits(n.free()) && objection(n) == "" && (best == nil || better(n, best)) {
			best = n
		}
	}
	if best == nil || task.Held[best.Name] == mostHeld {
		return best, 0
	}
	missing := float64(mostHeld - task.Held[best.Name])
	wait = max(time.Nanosecond, min(maxWait, time.Duration(missing/fetchRate*float64(time.Second))))
	if len(inRack) > 0 && inRack[best.Rack] < mostHeld {
		wait *= 2
	}
	return best, wait
}

// reserve keeps later demands off the nodes that are closest to having room, if room can come at all.
func (s *search) reserve(c *cluster) (reserved bool) {
	task, _ := s.task(0)
	objection := s.objections(c, task)
	var candidates []*slot
	room := 0
	for _, n := range c.nodes {
		if n.couldTake(s.Size) && (s.Together && s.unfit(n) == "" || objection(n) == "") {
			candidates = append(candidates, n)
			room += s.Size.Times(n.Capacity.Minus(n.Standing), s.needed())
		}
	}
	if room < s.needed() {
		return false
	}
	lacking := func(n *slot) float64 { return s.Size.Minus(n.free()).Share(s.Size) }
	for i := range s.needed() {
		member, _ := s.task(i)
		var closest *slot
		for _, n := range candidates {
			if s.firm(member, n) == "" && s.Size.Fits(n.Capacity.Minus(n.Standing).Minus(n.reserved)) && (closest == nil || lacking(n) < lacking(closest)) {
				closest = n
			}
		}
		if closest != nil {
			closest.reserved = closest.reserved.Plus(s.Size)
		}
	}
	return true
}
