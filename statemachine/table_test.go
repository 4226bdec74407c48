package statemachine

import (
	"fmt"
	"strings"
	"testing"
)

type rule = Rule[string, string, int]

var (
	row    = Row[string, string, int]
	ignore = Ignore[string, string, int]
)

func door(more ...rule) *Table[string, string, int] {
	return NewTable("SHUT", append([]rule{
		row("SHUT", "Push", "OPEN", 1),
		row("SHUT", "Knock", "SHUT", 2),
		ignore("Push", "it is open", "OPEN"),
	}, more...)...)
}

var knockWhenOpen = ignore("Knock", "nobody hears it", "OPEN")

func panicOf(f func()) (text string) {
	defer func() { text = fmt.Sprint(recover()) }()
	f()
	return ""
}

func TestFaultyTablesAreRefused(t *testing.T) {
	for want, more := range map[string][]rule{
		"Knock in OPEN is undecided":    nil,
		"Push in SHUT is decided twice": {knockWhenOpen, row("SHUT", "Push", "SHUT", 3)},
		"Push in OPEN is decided twice": {knockWhenOpen, row("OPEN", "Push", "SHUT", 3)},
		"LOCKED cannot be reached":      {knockWhenOpen, row("LOCKED", "Push", "OPEN", 3)},
		"Push in GONE is undecided":     {row("OPEN", "Knock", "GONE", 3)},
	} {
		if got := panicOf(func() { door(more...) }); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestOneMachineServesManyRecords(t *testing.T) {
	m := door(knockWhenOpen).NewMachine()
	front, back := "SHUT", "SHUT"
	for _, c := range []struct {
		state       *string
		event, want string
	}{
		{&front, "Push", "OPEN 1 true"},
		{&back, "Knock", "SHUT 2 true"},
		{&front, "Knock", "OPEN 0 false"},
		{&back, "Push", "OPEN 1 true"},
	} {
		action, handled := m.Fire(c.state, c.event)
		if got := fmt.Sprintf("%s %d %t", *c.state, action, handled); got != c.want {
			t.Errorf("%s: got %s, want %s", c.event, got, c.want)
		}
	}
	if got := panicOf(func() { m.Fire(&front, "Kick") }); got != "Kick in OPEN is not in the table" {
		t.Errorf("an unknown event gives %q", got)
	}
}

func TestMermaidDrawsOnlyChanges(t *testing.T) {
	want := "stateDiagram-v2 [*] --> SHUT SHUT --> OPEN: Push"
	if got := strings.Join(strings.Fields(door(knockWhenOpen).Mermaid()), " "); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
