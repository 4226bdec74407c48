package failure

import (
	"fmt"
	"testing"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func TestEveryReasonHasAMeaning(t *testing.T) {
	for number, name := range v1.Failure_Reason_name {
		if _, ok := meanings[v1.Failure_Reason(number)]; !ok && number != 0 {
			t.Errorf("%s has no meaning", name)
		}
	}
}

func TestExitCodes(t *testing.T) {
	for _, c := range []struct {
		reason    v1.Failure_Reason
		one, many int32
	}{
		{v1.Failure_EXIT_CODE, 42, 1},
		{v1.Failure_OUT_OF_MEMORY, 137, 1},
		{v1.Failure_COMMAND_NOT_FOUND, 127, 1},
		{v1.Failure_COMMAND_NOT_EXECUTABLE, 126, 1},
		{v1.Failure_BAD_SOURCE, 125, 125},
		{v1.Failure_CANCELLED, 130, 130},
	} {
		f := &v1.Failure{Reason: c.reason, ExitCode: 42}
		if one, many := ExitCode(f, true), ExitCode(f, false); one != c.one || many != c.many {
			t.Errorf("%s: got %d and %d, want %d and %d", c.reason, one, many, c.one, c.many)
		}
	}
}

func TestReasonSurvivesWrapping(t *testing.T) {
	f := From(fmt.Errorf("env: %w", Errorf(v1.Failure_NO_ROOM, "disk \xff full")), v1.Failure_NODE_FAULT)
	if f.Reason != v1.Failure_NO_ROOM || f.Message != "env: disk \uFFFD full" {
		t.Fatalf("got %v", f)
	}
}
