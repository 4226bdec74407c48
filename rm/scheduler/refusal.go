package scheduler

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/bobbin-run/bobbin/api/units"
)

func (s Size) String() string {
	return fmt.Sprintf("%s CPU and %s", cpus(s.CPUMillis), units.FormatBytes(s.Memory))
}

func cpus(millis int64) string { return strconv.FormatFloat(float64(millis)/1000, 'f', -1, 64) }

// refuse counts each node under the first requirement that rules it out.
func refuse(c *cluster, size Size, objection func(*slot) string) Refusal {
	refusal := Refusal{Reason: "no node that may run it has " + size.String() + " free"}
	switch {
	case len(c.nodes) == 0:
		refusal.Reason = "the cluster has no nodes: start an agent"
	case c.usable == 0:
		refusal.Reason = "no node is ready: see `bobbin nodes`"
	}
	for _, n := range c.nodes {
		requirement := ruleOut(n, size, objection)
		at := slices.IndexFunc(refusal.RuledOut, func(r RuledOut) bool { return r.Requirement == requirement })
		if at < 0 {
			at, refusal.RuledOut = len(refusal.RuledOut), append(refusal.RuledOut, RuledOut{Requirement: requirement})
		}
		refusal.RuledOut[at].Nodes++
	}
	return refusal
}

func ruleOut(n *slot, size Size, objection func(*slot) string) string {
	unreserved := n.Capacity.Minus(n.Used)
	switch {
	case n.Away != "":
		return n.Away
	case size.Memory > n.Capacity.Memory:
		return "too little memory in all"
	case size.CPUMillis > n.Capacity.CPUMillis:
		return "too few CPUs in all"
	case objection(n) != "":
		return objection(n)
	case size.Memory > unreserved.Memory:
		return "not enough free memory"
	case size.CPUMillis > unreserved.CPUMillis:
		return "not enough free CPU"
	}
	return "reserved for work that is ahead in the queue"
}

func refuseGang(members, room int) Refusal {
	return Refusal{Reason: fmt.Sprintf("its %d tasks start together, and there is room for %d", members, room)}
}

// Impossible says why some tasks could not run even on the empty nodes, or returns "".
// It goes after the stage's name. A cluster without nodes is given the benefit of the doubt.
func Impossible(nodes []Node, size Size, together int) string {
	var largest Size
	room := 0
	for _, n := range nodes {
		largest = Size{max(largest.CPUMillis, n.Capacity.CPUMillis), max(largest.Memory, n.Capacity.Memory)}
		room += size.Times(n.Capacity, together)
	}
	switch {
	case len(nodes) == 0 || room >= together:
		return ""
	case size.Memory > largest.Memory:
		return fmt.Sprintf("needs %s a task, and the largest node has %s: lower memory or add a node",
			units.FormatBytes(size.Memory), units.FormatBytes(largest.Memory))
	case size.CPUMillis > largest.CPUMillis:
		return fmt.Sprintf("needs %s CPUs a task, and the largest node has %s: lower cpu or add a node", cpus(size.CPUMillis), cpus(largest.CPUMillis))
	case room == 0:
		return fmt.Sprintf("needs %s a task, and no node has both: lower cpu or memory, or add a node", size)
	}
	return fmt.Sprintf("is a gang of %d tasks, and the nodes hold %d at once: lower tasks, cpu or memory, or add a node", together, room)
}
