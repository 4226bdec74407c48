// Package v1 holds the messages of Bobbin's API, generated from the .proto files beside it.
// The daemons store some of them, so a field's number and meaning never change.
package v1

// Protocol is the version of the stream between agents and the manager.
const Protocol = 1

// Ended reports whether the attempt's state is final.
func (s Attempt_State) Ended() bool {
	return s == Attempt_SUCCEEDED || s == Attempt_FAILED || s == Attempt_KILLED
}

// Ended reports whether the job's state is final.
func (s Job_State) Ended() bool {
	return s == Job_SUCCEEDED || s == Job_FAILED || s == Job_CANCELLED
}
