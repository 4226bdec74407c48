package scheduler

import (
	"fmt"
	"slices"
)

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
	if c.usable > 0 && !slices.ContainsFunc(c.nodes, func(n *slot) bool { return n.Away == "" && objection(n) == "" }) {
		first := c.nodes[slices.IndexFunc(c.nodes, func(n *slot) bool { return n.Away == "" })]
		refusal.Reason = fmt.Sprintf("no ready node may run it (%s: %s)", first.Name, objection(first))
	}
	return refusal
}

func ruleOut(n *slot, size Size, objection func(*slot) string) string {
	if n.Away != "" {
		return n.Away
	} else if i, lacking := size.lacks(n.Capacity); lacking {
		return dimensions[i].few + " in all"
	} else if why := objection(n); why != "" {
		return why
	} else if i, lacking := size.lacks(n.Capacity.Minus(n.Used)); lacking {
		return "not enough free " + dimensions[i].noun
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
		c := n.Capacity
		largest = Size{max(largest.CPUMillis, c.CPUMillis), max(largest.Memory, c.Memory), max(largest.GPUs, c.GPUs), max(largest.Disk, c.Disk)}
		room += size.Times(c, together)
	}
	switch i, lacking := size.lacks(largest); {
	case len(nodes) == 0 || room >= together:
		return ""
	case lacking:
		d := dimensions[i]
		return fmt.Sprintf("needs %s a task, and the largest node has %s: lower %s or add a node", d.format(size.amounts()[i]), d.format(largest.amounts()[i]), d.key)
	case room == 0:
		return fmt.Sprintf("needs %s a task, and no one node has all that: ask for less, or add a node", size)
	}
	return fmt.Sprintf("is a gang of %d tasks, and the nodes hold %d at once: lower tasks, cpu or memory, or add a node", together, room)
}
