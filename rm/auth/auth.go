// Package auth knows who may call the manager: users, nodes and jobs. It also keeps the users' credentials.
//
// Users' tokens are stored as hashes. All other tokens, and the key that seals credentials, derive from
// one secret in a file of its own, so a copy of the store alone reveals nothing.
package auth

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"
	"sync"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/internal/atomicfile"
	"github.com/bobbin-run/bobbin/internal/store"
)

// Role is the kind of a caller. Roles are bits, so that a set of them is one value.
type Role int

// Roles.
const (
	User Role = 1 << iota
	Admin
	Node
	// Worker fetches a job's resources.
	Worker
	// Driver controls one open job.
	Driver
)

// Caller is who a token stands for.
type Caller struct {
	Role Role
	// User is nil for a node. For a job's token, the server fills it in.
	User *v1.User
	Job  string
}

// Registry holds the users and their credentials.
type Registry struct {
	store    *store.Store
	secret   []byte
	firstUID uint32

	mutex   sync.RWMutex
	users   map[string]*v1.UserRecord
	byToken map[string]*v1.UserRecord
}

// Open loads the users, and the secret, which it makes the first time.
func Open(records *store.Store, secretPath string, firstUID uint32) (*Registry, error) {
	secret, err := atomicfile.ReadOrCreate(secretPath, func() ([]byte, error) { return []byte(rand.Text() + rand.Text()), nil })
	if err != nil {
		return nil, err
	}
	if len(secret) < sha256.Size {
		return nil, fmt.Errorf("%s is damaged: restore it from a backup", secretPath)
	}
	users, err := store.All[v1.UserRecord](records, userPrefix)
	r := &Registry{store: records, secret: secret, firstUID: firstUID, users: map[string]*v1.UserRecord{}, byToken: map[string]*v1.UserRecord{}}
	for _, user := range users {
		r.index(user)
	}
	return r, err
}

func (r *Registry) derive(purpose string) []byte {
	mac := hmac.New(sha256.New, r.secret)
	mac.Write([]byte(purpose))
	return mac.Sum(nil)
}

func (r *Registry) sign(claim string) string {
	return claim + "." + hex.EncodeToString(r.derive("token "+claim))
}

// NodeToken lets agents in.
func (r *Registry) NodeToken() string { return r.sign("node") }

// JobToken is the token of a job's workers, or of its driver.
func (r *Registry) JobToken(job string, driver bool) string {
	if driver {
		return r.sign("driver." + job)
	}
	return r.sign("worker." + job)
}

var signedRoles = map[string]Role{"node": Node, "worker": Worker, "driver": Driver}

// Identify returns who a token stands for.
func (r *Registry) Identify(token string) (Caller, bool) {
	if dot := strings.LastIndexByte(token, '.'); dot >= 0 {
		role, job, _ := strings.Cut(token[:dot], ".")
		return Caller{Role: signedRoles[role], Job: job}, hmac.Equal([]byte(token), []byte(r.sign(token[:dot])))
	}
	r.mutex.RLock()
	defer r.mutex.RUnlock()
	record := r.byToken[string(hash(token))]
	if record.GetUser().GetAdmin() {
		return Caller{Role: Admin, User: record.User}, true
	}
	return Caller{Role: User, User: record.GetUser()}, record != nil
}

func hash(token string) []byte {
	sum := sha256.Sum256([]byte(token))
	return sum[:]
}
