package client

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"

	"connectrpc.com/connect/v2"
)

const joinPrefix = "bobbin1."

// JoinToken packs an agent's configuration into one word.
func (c Config) JoinToken() string {
	text, _ := json.Marshal(c) // strings cannot fail
	return joinPrefix + base64.RawURLEncoding.EncodeToString(text)
}

// ParseJoinToken is the inverse of JoinToken.
func ParseJoinToken(token string) (config Config, err error) {
	encoded, ok := strings.CutPrefix(strings.TrimSpace(token), joinPrefix)
	text, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ok || err != nil || json.Unmarshal(text, &config) != nil {
		return config, errors.New("that is not a whole join token: copy the file join-token from the manager's directory")
	}
	return config, nil
}

// Refused reports whether the server itself turned a call down, so that repeating it would not help.
func Refused(err error) bool {
	failure, ok := errors.AsType[*connect.Error](err)
	return ok && failure.IsRemote() && failure.Code() != connect.CodeUnavailable && failure.Code() != connect.CodeCanceled
}
