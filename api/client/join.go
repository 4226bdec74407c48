package client

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"

	"connectrpc.com/connect/v2"
)

const joinPrefix = "bobbin1."

// Invitation is all that a new node needs. Since it holds the CA, the node trusts no other manager.
type Invitation struct {
	Config
	// Cluster tells one manager's state from another's, whatever its address and certificate.
	Cluster string `json:"cluster"`
}

// JoinToken packs an invitation into one word.
func (i Invitation) JoinToken() string {
	text, _ := json.Marshal(i) // strings cannot fail
	return joinPrefix + base64.RawURLEncoding.EncodeToString(text)
}

// ParseJoinToken is the inverse of JoinToken. It overlooks the line breaks that a mail or a terminal adds.
func ParseJoinToken(token string) (i Invitation, err error) {
	encoded, ok := strings.CutPrefix(strings.Join(strings.Fields(token), ""), joinPrefix)
	text, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ok || err != nil || json.Unmarshal(text, &i) != nil || i.Cluster == "" {
		return i, errors.New("that is not a whole join token: get one with `bobbin node token`")
	}
	return i, nil
}

// Refused reports whether the server itself turned a call down, so that repeating it would not help.
func Refused(err error) bool {
	failure, ok := errors.AsType[*connect.Error](err)
	return ok && failure.IsRemote() && failure.Code() != connect.CodeUnavailable && failure.Code() != connect.CodeCanceled
}
