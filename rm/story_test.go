package rm_test

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/bobbin-run/bobbin/api/id"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm"
	"github.com/bobbin-run/bobbin/rm/job"
	"github.com/bobbin-run/bobbin/rm/node"
)

// story tells what a world does. Attempt 1 of task 0 of stage m is m0.1 in the first job, and j2/m0.1 in the second.
type story struct {
	*world
	lines []string
	// told is the last that was said of each job and attempt.
	told map[string]string
}

var longID = regexp.MustCompile(`(?:job|task|attempt)_\d+_0*(\d+)(?:_([a-z0-9-]+)_0*(\d+)(?:_(\d+))?)?`)

func shorten(text string) string {
	return longID.ReplaceAllStringFunc(text, func(long string) string {
		part := longID.FindStringSubmatch(long)
		if part[2] == "" {
			return "j" + part[1]
		}
		task := strings.Replace(part[3], "999999999", "-prefetch", 1)
		return strings.TrimSuffix(strings.TrimPrefix("j"+part[1]+"/"+part[2]+task+"."+part[4], "j1/"), ".")
	})
}

func (s *story) say(format string, args ...any) {
	s.lines = append(s.lines, shorten(strings.TrimSpace(fmt.Sprintf(format, args...))))
}

// tell says the changes of state in one step, and then its messages.
func (s *story) tell(outputs []rm.Output) {
	before := len(s.lines)
	for _, output := range outputs {
		switch o := output.(type) {
		case node.Changed:
			s.say("%s: %s", o.Node, o.State)
		case job.Changed:
			name, _ := id.ParseJob(o.Job)
			s.tellJob(s.jobs[name.Number])
		case rm.Ended:
			s.tellJob(o.Job)
		}
	}
	uneventful := len(s.lines) == before
	for _, output := range outputs {
		switch o := output.(type) {
		case node.HangUp:
			s.say("hang up session %d: %s", o.Session, o.Why)
		case rm.ToNode:
			s.tellMessage(s.core.Nodes.Name(o.Session), o.Message, uneventful)
		}
	}
}

func (s *story) change(name, state, why string) {
	if before := s.told[name]; before != state {
		s.told[name] = state
		if why != "" {
			why = "(" + why + ")"
		}
		// A new attempt is told by the message that starts it.
		if before != "" {
			s.say("%s: %s -> %s %s", name, before, state, why)
		} else if state != v1.Attempt_ASSIGNED.String() {
			s.say("%s: %s %s", name, state, why)
		}
	}
}

func (s *story) tellJob(j *job.Job) {
	attempts, _, _ := j.Changes(0, 1<<30)
	for _, a := range attempts {
		state := a.State.String()
		if a.Withdrawn {
			state = "withdrawn"
		}
		s.change(a.Id, state, a.Failure.GetMessage())
	}
	view := j.View()
	s.change(view.Id, view.State.String(), "")
	if outcome := view.Outcome.String(); s.told["outcome of "+view.Id] != outcome {
		if s.told["outcome of "+view.Id] = outcome; j.Decided() {
			s.say("%s: outcome %s, exit code %d %s", view.Id, outcome, view.ExitCode, view.Failure.GetMessage())
		}
	}
}

func (s *story) tellMessage(to string, message *v1.ManagerMessage, uneventful bool) {
	switch m := message.Kind.(type) {
	case *v1.ManagerMessage_Start:
		s.say("%s <- start %s %s", to, m.Start.Attempt, details(m.Start))
	case *v1.ManagerMessage_Proceed:
		s.say("%s <- proceed %s", to, m.Proceed)
	case *v1.ManagerMessage_Kill:
		s.say("%s <- kill %s", to, m.Kill)
	case *v1.ManagerMessage_FinishJob:
		s.say("%s <- finish %s", to, m.FinishJob)
	case *v1.ManagerMessage_Pin:
		s.say("%s <- %s", to, describePin(m.Pin))
	case *v1.ManagerMessage_Acknowledge:
		// Every result is acknowledged; it is told only where nothing else came of it.
		if uneventful {
			s.say("%s <- acknowledge %s", to, m.Acknowledge)
		}
	}
}

func describePin(pin *v1.Pin) string {
	text := "pin " + pin.Digest
	for _, peer := range pin.Peers {
		text += " at " + peer.Node
	}
	return text
}

func details(a *v1.Assignment) string {
	var parts []string
	for _, input := range a.Inputs {
		text := input.Resource
		if input.Partition != nil {
			text += fmt.Sprint(" partition ", *input.Partition)
		}
		for _, location := range input.Locations {
			text += fmt.Sprint(" ", location.Peer.GetNode(), location.Attempts)
		}
		parts = append(parts, text)
	}
	for _, pin := range a.Pins {
		parts = append(parts, describePin(pin))
	}
	for _, variable := range a.Env {
		if strings.HasPrefix(variable, "BOBBIN_JOB_STATE") || strings.HasPrefix(variable, "BOBBIN_GANG_HOSTS") || strings.HasPrefix(variable, "BOBBIN_ITEM") {
			parts = append(parts, variable)
		}
	}
	if p := a.Publication; p != nil {
		parts = append(parts, fmt.Sprintf("copy %d outputs to %s, resumed=%t", len(p.Parts), p.Target.To, p.Resumed))
	}
	if a.DriverToken != "" {
		parts = append(parts, "token: "+a.DriverToken)
	}
	return strings.Join(parts, ", ")
}

func (s *story) status(view *v1.Job) {
	s.say("%s %s %.0f%% %s", view.Id, view.State, 100*view.Progress, view.Waiting)
	for _, stage := range view.Stages {
		counters := strings.Join(strings.Fields(stage.Counters.String()), " ")
		if stage.Finished != nil {
			counters += fmt.Sprint(" in ", stage.Finished.AsTime().Sub(stage.Started.AsTime()))
		}
		s.say("stage %s %s %.0f%% %s", stage.Name, stage.State, 100*stage.Progress, counters)
	}
	if len(view.AvoidedNodes) > 0 {
		s.say("avoids %v", view.AvoidedNodes)
	}
}

func (s *story) explain(j *job.Job) {
	for _, wait := range j.Explain() {
		if wait.Stage == "" {
			s.say("%s", wait.Reason)
		} else {
			s.say("%d of %s: %s", wait.Tasks, wait.Stage, wait.Reason)
		}
		for _, r := range wait.RuledOut {
			s.say("- %d nodes: %s", r.Nodes, r.Requirement)
		}
	}
}
