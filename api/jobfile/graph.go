package jobfile

import (
	"slices"
	"strings"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// graph is a job's stages, without its setup, driver and cleanup.
type graph struct {
	stages map[string]located
	names  []string
}

func newGraph(stages []located) *graph {
	g := &graph{stages: map[string]located{}}
	for _, l := range stages {
		g.put(l)
	}
	return g
}

func (g *graph) put(l located) {
	g.stages[l.stage.GetName()] = l
	g.names = append(g.names, l.stage.GetName())
}

func (g *graph) add(l located) error {
	if _, taken := g.stages[l.stage.GetName()]; taken {
		return l.at.key("name").errorf("two stages are named %q: give each a name of its own", l.stage.GetName())
	}
	g.put(l)
	return nil
}

func checkGraph(stages []located) error {
	g := newGraph(nil)
	for _, l := range stages {
		if err := g.add(l); err != nil {
			return err
		}
	}
	for _, l := range stages {
		if err := g.checkEdges(l); err != nil {
			return err
		}
	}
	done := map[string]bool{}
	for _, name := range g.names {
		if err := g.findCycle([]string{name}, done); err != nil {
			return err
		}
	}
	return nil
}

// edge is one stage's wait for another.
type edge struct {
	upstream string
	at       field
}

func edges(l located) []edge {
	var all []edge
	for i, input := range l.stage.GetInputs() {
		all = append(all, edge{input.GetStage(), l.at.key("inputs").index(i).key("stage")})
	}
	for i, name := range l.stage.GetNeeds() {
		all = append(all, edge{name, l.at.key("needs").index(i)})
	}
	return all
}

func (g *graph) checkEdges(l located) error {
	name := l.stage.GetName()
	if len(l.stage.GetNeeds()) > MaxStages || len(l.stage.GetInputs()) > MaxStages {
		return l.at.errorf("stage %q waits for more than the limit of %d stages", name, MaxStages)
	}
	for _, e := range edges(l) {
		_, known := g.stages[e.upstream]
		switch {
		case e.upstream == Setup:
			return e.at.errorf("the setup always runs before every stage, and has no output: remove it here")
		case !known:
			return e.at.errorf("there is no stage %.60q%s", e.upstream, suggest(e.upstream, g.names))
		case e.upstream == name:
			return e.at.errorf("stage %q waits for itself", name)
		}
	}
	seen := map[string]bool{}
	for i, input := range l.stage.GetInputs() {
		at := l.at.key("inputs").index(i)
		if seen[input.GetStage()] {
			return at.errorf("stage %q is an input twice: keep one", input.GetStage())
		}
		seen[input.GetStage()] = true
		if err := g.checkTake(l.stage, input, at.key("take")); err != nil {
			return err
		}
	}
	return nil
}

func (g *graph) checkTake(consumer *v1.StageSpec, input *v1.StageInput, at field) error {
	producer := g.stages[input.GetStage()].stage
	switch take := input.GetTake(); {
	case v1.StageInput_Take_name[int32(take)] == "":
		return at.errorf("take must be all, partition or index")
	case producer.GetLocalizeOnly():
		return at.errorf("stage %q only localizes, and has no output: use needs", producer.GetName())
	case take == v1.StageInput_INDEX && producer.GetTasks() != consumer.GetTasks():
		return at.errorf("take: index pairs tasks one to one, but stage %q has %d and stage %q has %d",
			producer.GetName(), producer.GetTasks(), consumer.GetName(), consumer.GetTasks())
	case take != v1.StageInput_PARTITION:
		return nil
	}
	partitions := func(in *v1.StageInput) bool {
		return in.GetTake() == v1.StageInput_PARTITION && in.GetStage() == producer.GetName()
	}
	for _, name := range g.names {
		other := g.stages[name].stage
		if other == consumer {
			break
		}
		if other.GetTasks() != consumer.GetTasks() && slices.ContainsFunc(other.GetInputs(), partitions) {
			return at.errorf("stage %q wants the output of %q in %d partitions, but stage %q wants it in %d: give both the same tasks",
				consumer.GetName(), producer.GetName(), consumer.GetTasks(), name, other.GetTasks())
		}
	}
	return nil
}

// findCycle walks upstream from the last stage of trail.
func (g *graph) findCycle(trail []string, done map[string]bool) error {
	name := trail[len(trail)-1]
	if done[name] {
		return nil
	}
	for _, e := range edges(g.stages[name]) {
		if start := slices.Index(trail, e.upstream); start >= 0 {
			return e.at.errorf("the stages wait for each other in a cycle: %s -> %s", strings.Join(trail[start:], " -> "), e.upstream)
		}
		if err := g.findCycle(append(trail, e.upstream), done); err != nil {
			return err
		}
	}
	done[name] = true
	return nil
}
