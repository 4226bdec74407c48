package job

import (
	"slices"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// NodeLost gives up on a node: its attempts, its outputs and its cleanup.
func (j *Job) NodeLost(node string) {
	// It may have confirmed its cleanup and still owe the result of a killed attempt.
	j.leave(node, func(a *attempt) { j.abandon(a, failure.New(v1.Failure_NODE_LOST, "node %s was lost", node)) })
	j.NodeCleaned(node)
}

// Evacuate moves all that is left on a draining node elsewhere.
func (j *Job) Evacuate(node string) {
	j.leave(node, func(a *attempt) { j.stop(a, failure.New(v1.Failure_NODE_LOST, "node %s was drained", node)) })
}

// Concerns reports whether what happens to a node can matter to the job.
func (j *Job) Concerns(node string) bool { return j.nodes[node] || len(j.byNode[node]) > 0 }

func (j *Job) leave(node string, end func(*attempt)) {
	for _, a := range j.byNode[node] {
		if a.claim != nil {
			end(a)
		}
	}
	if j.nodes[node] {
		for _, a := range j.byNode[node] {
			j.loseOutput(a)
		}
	}
}

// NeedsOutputsOn reports whether a task may yet read an output that is on a node.
func (j *Job) NeedsOutputsOn(node string) bool {
	return j.nodes[node] && j.working() && slices.ContainsFunc(j.byNode[node], func(a *attempt) bool {
		unsettled := slices.ContainsFunc(a.task.stage.consumers, func(e edge) bool { return !e.to.settled() })
		return unsettled && a == a.task.winner() && !a.record.Lost && a.task.awaitedByReader()
	})
}

func (t *task) awaitedByReader() bool {
	return slices.ContainsFunc(t.stage.consumers, func(e edge) bool {
		if reader := e.to.tasks[t.index]; e.byIndex() && reader != nil {
			return !ended(reader.state)
		}
		return !e.to.settled()
	})
}

func (t *task) reads(producer *task) bool {
	return slices.ContainsFunc(t.stage.upstream, func(e edge) bool {
		return e.input != nil && e.from == producer.stage && (!e.byIndex() || t.index == producer.index)
	})
}

type entrustment struct{ node, credential string }

// entrust notes that a node was given an assignment, and which credentials that needs.
func (j *Job) entrust(node string, assignment *v1.Assignment) {
	j.given[node] = true
	for _, name := range credentialsOf(assignment) {
		j.entrusted[entrustment{node, name}] = true
	}
}

func credentialsOf(assignment *v1.Assignment) (names []string) {
	add := func(name string) {
		if name != "" {
			names = append(names, name)
		}
	}
	for _, resource := range assignment.GetResources() {
		add(resource.Credential)
	}
	for _, name := range assignment.GetSecrets() {
		add(name)
	}
	add(assignment.GetPublication().GetTarget().GetCredential())
	return names
}

// Given reports whether a node was ever given work of the job. What a node says of itself does not count.
func (j *Job) Given(node string) bool { return j.given[node] }

// Entrusts reports whether the work that a node was given needs a credential.
func (j *Job) Entrusts(node, credential string) bool {
	// A restarted manager has forgotten what it sent.
	return j.entrusted[entrustment{node, credential}] || slices.ContainsFunc(j.byNode[node], func(a *attempt) bool {
		if a.claim == nil {
			return false
		}
		assignment, err := j.assignment(a)
		j.withCredentials(assignment.GetResources())
		return err == nil && slices.Contains(credentialsOf(assignment), credential)
	})
}
