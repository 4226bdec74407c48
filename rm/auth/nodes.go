package auth

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm/refusal"
	"github.com/bobbin-run/bobbin/statemachine"
)

const identityPrefix = "identity/"

// identity is one node's. Its tokens are signed, not stored, so renewing one changes no record.
type identity struct {
	*v1.IdentityRecord
	validity
}

// JoinToken lets any number of nodes join until it expires.
func (r *Registry) JoinToken(now, expires time.Time) string {
	return r.sign(fmt.Sprintf("join.%d.%d", now.UnixMicro(), expires.UnixMicro()))
}

// parseTime reads what this package signed.
func parseTime(micros string) time.Time {
	n, _ := strconv.ParseInt(micros, 10, 64)
	return time.UnixMicro(n)
}

func identifyJoiner(now time.Time, claim string) (Caller, error) {
	invited, expires, _ := strings.Cut(claim, ".")
	if now.After(parseTime(expires)) {
		return Caller{}, errors.New("the join token has expired: get a new one with `bobbin node token`")
	}
	return Caller{Role: Joiner, Valid: context.Background(), invited: parseTime(invited)}, nil
}

func (r *Registry) identifyNode(now time.Time, claim string) (Caller, error) {
	generation, claim, _ := strings.Cut(claim, ".")
	expires, name, _ := strings.Cut(claim, ".")
	const advice = "start the agent with a new --join token"
	switch node := r.nodes[name]; {
	case node == nil || node.Generation != generation:
		return Caller{}, fmt.Errorf("node %s was removed or replaced: %s", name, advice)
	case now.After(parseTime(expires)):
		return Caller{}, fmt.Errorf("node %s was away until its identity expired: %s", name, advice)
	default:
		return Caller{Role: Node, Node: name, Valid: node.valid}, nil
	}
}

// Join gives a host an identity. A name that another host has is refused, unless that one is lost.
func (r *Registry) Join(now time.Time, joiner Caller, name, instance string, lost bool) (*v1.Identity, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, other := range r.nodes {
		sameHost := other.Instance == instance
		switch {
		case other.Generation == "" && (other.Node == name || sameHost) && joiner.invited.Before(other.Removed.AsTime()):
			return nil, refusal.Forbiddenf("node %s was removed after this join token was made: get a new one with `bobbin node token`", other.Node)
		case other.Generation != "" && other.Node == name && !sameHost && !lost:
			return nil, refusal.WrongStatef("another host is already node %q: choose another --name, or run `bobbin node remove %s`", name, name)
		}
	}
	if err := r.setIdentity(&v1.IdentityRecord{Node: name, Instance: instance, Generation: rand.Text()}); err != nil {
		return nil, err
	}
	return r.issueIdentity(now, name), nil
}

// Renew gives a node a token with a new lifetime.
func (r *Registry) Renew(now time.Time, node Caller) (*v1.Identity, error) {
	r.mutex.RLock()
	defer r.mutex.RUnlock()
	if node.Valid.Err() != nil {
		return nil, refusal.Forbiddenf("node %s was removed or replaced", node.Node)
	}
	return r.issueIdentity(now, node.Node), nil
}

func (r *Registry) issueIdentity(now time.Time, name string) *v1.Identity {
	expires := now.Add(r.IdentityLifetime)
	return &v1.Identity{
		Token:  r.sign(fmt.Sprintf("node.%s.%d.%s", r.nodes[name].Generation, expires.UnixMicro(), name)),
		Issued: timestamppb.New(now), Expires: timestamppb.New(expires),
	}
}

// RemoveNode revokes a node's identity, and reports whether it had one.
func (r *Registry) RemoveNode(now time.Time, name string) (bool, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	node := r.nodes[name]
	if node == nil || node.Generation == "" {
		return false, nil
	}
	return true, r.setIdentity(&v1.IdentityRecord{Node: name, Instance: node.Instance, Removed: timestamppb.New(now)})
}

func (r *Registry) setIdentity(record *v1.IdentityRecord) error {
	if err := r.store.Commit([]statemachine.Record{{Key: identityPrefix + record.Node, Value: record}}); err != nil {
		return err
	}
	if old := r.nodes[record.Node]; old != nil {
		old.revoke()
	}
	r.nodes[record.Node] = &identity{record, newValidity()}
	return nil
}
