package auth

import (
	"crypto/rand"
	"maps"
	"math"
	"regexp"
	"slices"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm/refusal"
	"github.com/bobbin-run/bobbin/statemachine"
)

const (
	userPrefix = "user/"
	// FirstAdmin is the user that a new manager starts with.
	FirstAdmin = "admin"
)

// A user's name is also a directory's, and an account's inside containers.
var userName = regexp.MustCompile(`^[a-z_][a-z0-9_.-]{0,31}$`)

func (r *Registry) index(record *v1.UserRecord) {
	delete(r.byToken, string(r.users[record.User.Name].GetTokenSha256()))
	r.users[record.User.Name], r.byToken[string(record.TokenSha256)] = record, record
}

// AddUser returns the new user and their token, which is not kept.
func (r *Registry) AddUser(name string, admin bool, uid uint32) (*v1.User, string, error) {
	if !userName.MatchString(name) || name == "root" {
		return nil, "", refusal.Invalidf("%q cannot be a user's name: use up to 32 lower-case letters, digits, dots, dashes and underscores, and not root", name)
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.users[name] != nil {
		return nil, "", refusal.WrongStatef("user %q already exists", name)
	}
	next := r.firstUID
	for _, other := range r.users {
		if other.User.Uid == uid {
			return nil, "", refusal.WrongStatef("uid %d belongs to user %q: two users cannot share one", uid, other.User.Name)
		}
		next = max(next, other.User.Uid+1)
	}
	if uid >= r.firstUID-1 || next >= math.MaxInt32 {
		return nil, "", refusal.Invalidf("the uids from %d on are reserved: name a lower one, or none", r.firstUID-1)
	}
	if uid == 0 {
		uid = next
	}
	user := &v1.User{Name: name, Uid: uid, Admin: admin}
	token, err := r.issue(user)
	return user, token, err
}

// ResetFirstAdmin gives FirstAdmin a new token, and makes that user if need be.
func (r *Registry) ResetFirstAdmin() (token string, err error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if existing := r.users[FirstAdmin]; existing != nil {
		return r.issue(existing.User)
	}
	return r.issue(&v1.User{Name: FirstAdmin, Uid: r.firstUID, Admin: true})
}

func (r *Registry) issue(user *v1.User) (string, error) {
	token := "bobbin_" + rand.Text()
	record := &v1.UserRecord{User: user, TokenSha256: hash(token)}
	if err := r.store.Commit([]statemachine.Record{{Key: userPrefix + user.Name, Value: record}}); err != nil {
		return "", err
	}
	r.index(record)
	return token, nil
}

// Users lists the users by name.
func (r *Registry) Users() (users []*v1.User) {
	r.mutex.RLock()
	defer r.mutex.RUnlock()
	for _, name := range slices.Sorted(maps.Keys(r.users)) {
		users = append(users, r.users[name].User)
	}
	return users
}
