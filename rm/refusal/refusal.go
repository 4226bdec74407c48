// Package refusal is the error for a request that the manager turns down, classed by what the caller does next.
package refusal

import "fmt"

// Kind says what the caller should do.
type Kind int

// Kinds.
const (
	// Invalid requests must be changed.
	Invalid Kind = iota
	// NotFound is also the answer for what belongs to another user.
	NotFound
	// WrongState requests may work once something else has happened.
	WrongState
	// Overloaded requests may work later.
	Overloaded
	// Forbidden requests need an administrator.
	Forbidden
)

// Error is a refusal. Its text is for users.
type Error struct {
	Kind    Kind
	Message string
}

func (e *Error) Error() string { return e.Message }

// Invalidf returns an Invalid error.
func Invalidf(format string, args ...any) error { return &Error{Invalid, fmt.Sprintf(format, args...)} }

// NotFoundf returns a NotFound error.
func NotFoundf(format string, args ...any) error {
	return &Error{NotFound, fmt.Sprintf(format, args...)}
}

// WrongStatef returns a WrongState error.
func WrongStatef(format string, args ...any) error {
	return &Error{WrongState, fmt.Sprintf(format, args...)}
}

// Overloadedf returns an Overloaded error.
func Overloadedf(format string, args ...any) error {
	return &Error{Overloaded, fmt.Sprintf(format, args...)}
}

// Forbiddenf returns a Forbidden error.
func Forbiddenf(format string, args ...any) error {
	return &Error{Forbidden, fmt.Sprintf(format, args...)}
}
