// Package server is the manager: it runs package rm on a dispatcher, and serves the API.
//
// Its directory holds the store, the blobs, the CA and the secret. Whatever a call has acknowledged is durable there.
package server

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/grpcreflect/v2"
	"golang.org/x/sync/errgroup"

	"github.com/bobbin-run/bobbin/api/client"
	"github.com/bobbin-run/bobbin/api/v1/v1connect"
	"github.com/bobbin-run/bobbin/internal/atomicfile"
	"github.com/bobbin-run/bobbin/internal/config"
	"github.com/bobbin-run/bobbin/internal/pki"
	"github.com/bobbin-run/bobbin/internal/serve"
	"github.com/bobbin-run/bobbin/internal/store"
	"github.com/bobbin-run/bobbin/rm"
	"github.com/bobbin-run/bobbin/rm/auth"
	"github.com/bobbin-run/bobbin/rm/blob"
	"github.com/bobbin-run/bobbin/rm/job"
	"github.com/bobbin-run/bobbin/rm/node"
	"github.com/bobbin-run/bobbin/statemachine"
)

// Files that a manager writes for others.
const (
	AdminConfigFile = "client.yaml"
	JoinTokenFile   = "join-token"
	CAFile          = "ca.crt"
)

const tickInterval = 100 * time.Millisecond

// Config is a manager's settings.
type Config struct {
	Dir      string
	Listener net.Listener
	// Address is what clients and agents dial. The certificate is also good for Hosts.
	Address  string
	Hosts    []string
	FirstUID uint32
	Policy   rm.Config
}

type dispatcher = statemachine.Dispatcher[rm.Event, rm.Output]

// manager is what the services share.
type manager struct {
	dispatcher *dispatcher
	core       *rm.Core
	auth       *auth.Registry
	blobs      *blob.Store
	jobs       *jobs
	sessions   *sessions
	// owners has the *v1.User of each job that has not ended.
	owners sync.Map
}

// Run runs a manager until ctx ends or its state cannot be saved.
func Run(ctx context.Context, c Config) error {
	records, err := store.Open(filepath.Join(c.Dir, "state.db"))
	if err != nil {
		return err
	}
	defer records.Close()
	m, err := open(c, records)
	if err != nil {
		return err
	}
	certificate, err := introduce(c, m.auth)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return m.dispatcher.Run(ctx) })
	group.Go(func() error {
		// The restored jobs' tokens must be good before the first call.
		if _, err := m.dispatcher.Ask(rm.Settle{}); err != nil {
			return nil
		}
		slog.Info("manager started", "address", c.Address)
		return serve.Connect(ctx, c.Listener, certificate, m.services())
	})
	group.Go(func() error {
		m.jobs.sweepUploads(ctx, m.blobs)
		return nil
	})
	return group.Wait()
}

func open(c Config, records *store.Store) (m *manager, err error) {
	m = &manager{sessions: newSessions()}
	if m.auth, err = auth.Open(records, filepath.Join(c.Dir, "secret.key"), c.FirstUID); err != nil {
		return nil, err
	}
	if m.blobs, err = blob.Open(filepath.Join(c.Dir, "blobs")); err != nil {
		return nil, err
	}
	saved, err := loadActive(records)
	if err != nil {
		return nil, err
	}
	c.Policy.Token = m.auth.JobToken
	m.core = rm.New(time.Now(), c.Policy, saved)
	m.dispatcher = statemachine.NewDispatcher(statemachine.Loop[rm.Event, rm.Output]{
		Step: m.core.Step, Settle: rm.Settle{}, Tick: rm.Tick{}, Interval: tickInterval, Commit: records.Commit, Perform: m.perform,
	})
	m.jobs = newJobs(m.dispatcher, m.core, records)
	return m, nil
}

// introduce writes what clients and agents need to reach the manager, and returns its certificate.
func introduce(c Config, users *auth.Registry) (certificate tls.Certificate, err error) {
	ca, err := pki.SelfSigned(filepath.Join(c.Dir, "ca.key"), "Bobbin CA")
	if err != nil {
		return certificate, err
	}
	adminPath := filepath.Join(c.Dir, AdminConfigFile)
	// Whoever can write this directory is the administrator, so a missing token is simply replaced.
	admin, _ := config.ReadClient(adminPath)
	if caller, _ := users.Identify(admin.Token); caller.Role != auth.Admin {
		if admin.Token, err = users.ResetFirstAdmin(); err != nil {
			return certificate, err
		}
	}
	admin.Address, admin.CA = c.Address, pki.PEM(ca)
	agents := client.Config{Address: c.Address, CA: admin.CA, Token: users.NodeToken()}
	err = errors.Join(
		atomicfile.Write(filepath.Join(c.Dir, CAFile), []byte(admin.CA), 0o644),
		atomicfile.Write(filepath.Join(c.Dir, JoinTokenFile), []byte(agents.JoinToken()+"\n"), 0o600),
		atomicfile.Write(adminPath, config.MarshalClient(admin), 0o600),
	)
	if err != nil {
		return certificate, err
	}
	host, _, _ := net.SplitHostPort(c.Address)
	hostname, _ := os.Hostname()
	return pki.Issue(ca, append([]string{host, hostname, "localhost", "127.0.0.1", "::1"}, c.Hosts...))
}

func (m *manager) services() *connect.Server {
	server := connect.NewServer(m.guard)
	v1connect.RegisterJobServiceHandler(server, jobService{m})
	v1connect.RegisterNodeServiceHandler(server, nodeService{m})
	v1connect.RegisterBlobServiceHandler(server, blobService{m})
	v1connect.RegisterUserServiceHandler(server, userService{m.auth})
	v1connect.RegisterAgentServiceHandler(server, agentService{m})
	grpcreflect.Register(server)
	return server
}

func (m *manager) perform(output rm.Output) {
	switch o := output.(type) {
	case rm.ToNode:
		m.sessions.send(o.Session, o.Message)
	case node.HangUp:
		m.sessions.hangUp(o.Session, o.Why)
	case node.Changed:
		slog.Info("node changed", "node", o.Node, "state", o.State)
	case job.Changed:
		m.jobs.watchers.wake(o.Job)
	case rm.Admitted:
		m.owners.Store(o.Job, o.User)
	case rm.Ended:
		m.owners.Delete(o.Job.ID().String())
		m.jobs.recent.keep(o.Job)
		slog.Info("job ended", "job", o.Job.ID(), "state", o.Job.State())
	}
}

// ask runs a command.
func (m *manager) ask(command rm.Event) (rm.Reply, error) {
	outputs, err := m.dispatcher.Ask(command)
	for _, output := range outputs {
		if reply, ok := output.(rm.Reply); ok && err == nil {
			return reply, reply.Err
		}
	}
	return rm.Reply{}, err
}
