// Package statemachine holds the typed transition tables and the event dispatcher that every core runs on.
// It keeps no state of its own: states live in the cores' records.
package statemachine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/looplab/fsm"
)

// Rule decides what one event does in some states. S is the type of states, E of events, and A of actions.
type Rule[S, E comparable, A any] struct {
	from    []S
	event   E
	to      S
	action  A
	ignored string
}

// Row moves from one state to another, or to the same, and names the action to run after the move.
func Row[S, E comparable, A any](from S, event E, to S, action A) Rule[S, E, A] {
	return Rule[S, E, A]{from: []S{from}, event: event, to: to, action: action}
}

// Ignore drops an event in some states, and says why that is right.
func Ignore[S, E comparable, A any](event E, why string, in ...S) Rule[S, E, A] {
	return Rule[S, E, A]{from: in, event: event, ignored: why}
}

type pair[S, E comparable] struct {
	state S
	event E
}

// Table decides every pair of state and event. It is immutable.
type Table[S, E comparable, A any] struct {
	initial S
	states  []S
	events  []E
	rules   map[pair[S, E]]Rule[S, E, A]
}

// NewTable panics if a pair is undecided or decided twice, or if a state cannot be reached,
// so that a faulty table stops every test and program that holds it.
func NewTable[S, E comparable, A any](initial S, rules ...Rule[S, E, A]) *Table[S, E, A] {
	t := &Table[S, E, A]{initial: initial, states: []S{initial}, rules: map[pair[S, E]]Rule[S, E, A]{}}
	var faults []error
	for _, rule := range rules {
		t.events = appendNew(t.events, rule.event)
		for _, from := range rule.from {
			t.states = appendNew(t.states, from)
			if _, taken := t.rules[pair[S, E]{from, rule.event}]; taken {
				faults = append(faults, fmt.Errorf("%v in %v is decided twice", rule.event, from))
			}
			t.rules[pair[S, E]{from, rule.event}] = rule
		}
		if rule.ignored == "" {
			t.states = appendNew(t.states, rule.to)
		}
	}
	if err := errors.Join(append(faults, t.gaps()...)...); err != nil {
		panic(err)
	}
	return t
}

// gaps asks the library's machine, since it alone decides destinations.
func (t *Table[S, E, A]) gaps() (faults []error) {
	m := t.NewMachine()
	reached := []S{t.initial}
	for i := 0; i < len(reached); i++ {
		for _, event := range t.events {
			state := reached[i]
			if m.can(state, event) {
				m.Fire(&state, event)
				reached = appendNew(reached, state)
			} else if t.rules[pair[S, E]{state, event}].ignored == "" {
				faults = append(faults, fmt.Errorf("%v in %v is undecided", event, state))
			}
		}
	}
	for _, state := range t.states {
		if !slices.Contains(reached, state) {
			faults = append(faults, fmt.Errorf("%v cannot be reached", state))
		}
	}
	return faults
}

// Mermaid draws the table's changes of state.
func (t *Table[S, E, A]) Mermaid() string {
	changes := t.newFSM(func(from, to S) bool { return from != to })
	diagram, _ := fsm.VisualizeForMermaidWithGraphType(changes, fsm.StateDiagram) // fails only for an unknown type
	return diagram
}

func (t *Table[S, E, A]) newFSM(include func(from, to S) bool) *fsm.FSM {
	var rows []fsm.EventDesc
	for at, rule := range t.rules {
		if rule.ignored == "" && include(at.state, rule.to) {
			rows = append(rows, fsm.EventDesc{Name: fmt.Sprint(at.event), Src: []string{fmt.Sprint(at.state)}, Dst: fmt.Sprint(rule.to)})
		}
	}
	return fsm.NewFSM(fmt.Sprint(t.initial), rows, nil)
}

// Machine runs a table for all the records of one core. It must stay on one goroutine.
type Machine[S, E comparable, A any] struct {
	table      *Table[S, E, A]
	fsm        *fsm.FSM
	stateNames map[S]string
	eventNames map[E]string
	states     map[string]S
}

// NewMachine returns a machine of the table.
func (t *Table[S, E, A]) NewMachine() *Machine[S, E, A] {
	m := &Machine[S, E, A]{
		table:      t,
		fsm:        t.newFSM(func(S, S) bool { return true }),
		stateNames: map[S]string{},
		eventNames: map[E]string{},
		states:     map[string]S{},
	}
	for _, state := range t.states {
		m.stateNames[state] = fmt.Sprint(state)
		m.states[fmt.Sprint(state)] = state
	}
	for _, event := range t.events {
		m.eventNames[event] = fmt.Sprint(event)
	}
	return m
}

// Fire applies an event to a record's state. It returns the action for the caller to run,
// or false if the table ignores the event.
func (m *Machine[S, E, A]) Fire(state *S, event E) (action A, handled bool) {
	rule, decided := m.table.rules[pair[S, E]{*state, event}]
	if !decided {
		panic(fmt.Sprintf("%v in %v is not in the table", event, *state))
	}
	if rule.ignored != "" {
		return action, false
	}
	m.fsm.SetState(m.stateNames[*state])
	// A cancelled context would wedge the machine for good.
	err := m.fsm.Event(context.Background(), m.eventNames[event])
	if _, stayed := errors.AsType[fsm.NoTransitionError](err); err != nil && !stayed {
		panic(err)
	}
	*state = m.states[m.fsm.Current()]
	return rule.action, true
}

func (m *Machine[S, E, A]) can(state S, event E) bool {
	m.fsm.SetState(m.stateNames[state])
	return m.fsm.Can(m.eventNames[event])
}

func appendNew[T comparable](list []T, value T) []T {
	if slices.Contains(list, value) {
		return list
	}
	return append(list, value)
}
