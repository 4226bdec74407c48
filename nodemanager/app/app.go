// Package app is the core that tracks each job's presence on a node, and ends it in order:
// containers first, then files.
//
// It does no I/O. A job's record is saved with its first launch, and deleted after its files.
package app

import (
	"maps"
	"slices"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/statemachine"
)

// RecordPrefix is where ApplicationRecords are stored.
const RecordPrefix = "application/"

type state string

const (
	running   state = "RUNNING"
	finishing state = "FINISHING"
	removing  state = "REMOVING"
	finished  state = "FINISHED"
)

type trigger string

const (
	finish  trigger = "Finish"
	drained trigger = "Drained"
	removed trigger = "Removed"
)

type action func(*Core, *application)

var (
	row    = statemachine.Row[state, trigger, action]
	ignore = statemachine.Ignore[state, trigger, action]
)

var lifecycle = statemachine.NewTable(running,
	row(running, finish, finishing, (*Core).killContainers),
	row(finishing, drained, removing, (*Core).removeFiles),
	row(removing, removed, finished, (*Core).confirm),

	ignore(finish, "the manager repeated it", finishing, removing, finished),
	ignore(drained, "more containers may come", running),
	ignore(drained, "it is past its containers", removing, finished),
	ignore(removed, "no removal is under way", running, finishing, finished),
)

// Diagram draws the application machine in Mermaid.
func Diagram() string { return lifecycle.Mermaid() }

// Event is what the core is told.
type Event interface{ applicationEvent() }

type event struct{}

func (event) applicationEvent() {}

// Events.
type (
	// Restore brings back a job that an earlier agent saved.
	Restore struct {
		event
		Record *v1.ApplicationRecord
	}
	// Admit adds a container to its job. A job that is finishing answers with Kill.
	Admit struct {
		event
		Assignment *v1.Assignment
	}
	// Launching says that the job is about to leave something on the node.
	Launching struct {
		event
		Job string
	}
	// ContainerGone takes a container off its job.
	ContainerGone struct {
		event
		Job, Container string
	}
	// Finish ends a job on this node.
	Finish struct {
		event
		Job string
	}
	// FilesRemoved answers RemoveFiles.
	FilesRemoved struct {
		event
		Job string
	}
)

// Output is what the core wants done.
type Output any

// Outputs, besides statemachine.Record.
type (
	// Kill ends a container.
	Kill struct{ Container string }
	// RemoveFiles deletes a job's cache entries and outputs.
	RemoveFiles struct{ Job string }
	// Finished tells the manager that nothing of a job is left.
	Finished struct{ Job string }
)

// Core holds the jobs of one node.
type Core struct {
	machine      *statemachine.Machine[state, trigger, action]
	applications map[string]*application
	outputs      []Output
}

type application struct {
	job        string
	state      state
	record     *v1.ApplicationRecord
	saved      bool
	containers map[string]bool
}

// New returns a core without jobs.
func New() *Core {
	return &Core{machine: lifecycle.NewMachine(), applications: map[string]*application{}}
}

// Step handles one event.
func (c *Core) Step(e Event) []Output {
	switch e := e.(type) {
	case Restore:
		a := c.application(e.Record.Job)
		a.record, a.saved = e.Record, true
	case Admit:
		c.admit(e.Assignment)
	case Launching:
		if a := c.application(e.Job); !a.saved {
			a.saved = true
			c.emit(statemachine.Record{Key: RecordPrefix + a.job, Value: a.record})
		}
	case ContainerGone:
		if a := c.applications[e.Job]; a != nil {
			delete(a.containers, e.Container)
			c.checkDrained(a)
		}
	case Finish:
		c.fire(c.application(e.Job), finish)
	case FilesRemoved:
		if a := c.applications[e.Job]; a != nil {
			c.fire(a, removed)
		}
	}
	outputs := c.outputs
	c.outputs = nil
	return outputs
}

func (c *Core) application(job string) *application {
	if c.applications[job] == nil {
		c.applications[job] = &application{job: job, state: running, containers: map[string]bool{}}
	}
	return c.applications[job]
}

func (c *Core) admit(assignment *v1.Assignment) {
	a := c.application(assignment.Job)
	a.containers[assignment.Attempt] = true
	// A record made from an adopted container has no token.
	if a.record == nil || a.record.JobToken == "" && assignment.JobToken != "" {
		a.record = &v1.ApplicationRecord{Job: a.job, User: assignment.User.GetName(), JobToken: assignment.JobToken}
		if a.saved {
			c.emit(statemachine.Record{Key: RecordPrefix + a.job, Value: a.record})
		}
	}
	if a.state != running {
		c.emit(Kill{assignment.Attempt})
	}
}

func (c *Core) emit(output Output) { c.outputs = append(c.outputs, output) }

func (c *Core) fire(a *application, t trigger) {
	if act, handled := c.machine.Fire(&a.state, t); handled {
		act(c, a)
	}
}

func (c *Core) killContainers(a *application) {
	for _, id := range slices.Sorted(maps.Keys(a.containers)) {
		c.emit(Kill{id})
	}
	c.checkDrained(a)
}

func (c *Core) checkDrained(a *application) {
	if len(a.containers) == 0 {
		c.fire(a, drained)
	}
}

func (c *Core) removeFiles(a *application) { c.emit(RemoveFiles{a.job}) }

func (c *Core) confirm(a *application) {
	delete(c.applications, a.job)
	if a.saved {
		c.emit(statemachine.Record{Key: RecordPrefix + a.job})
	}
	c.emit(Finished{a.job})
}

// Jobs lists the jobs that are present.
func (c *Core) Jobs() []string { return slices.Sorted(maps.Keys(c.applications)) }

// Record returns who a running job belongs to, and its token, or nil. The caller must not change it.
func (c *Core) Record(job string) *v1.ApplicationRecord {
	if a := c.applications[job]; a != nil && a.state == running {
		return a.record
	}
	return nil
}
