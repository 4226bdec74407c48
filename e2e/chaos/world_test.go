package chaos

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/api/client"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/e2e/harness"
	"github.com/bobbin-run/bobbin/internal/config"
)

const (
	lostAfter = 3 * time.Second
	// spared is never killed, so that what it gathers over the whole run shows.
	spared = "node-1"
	// cramped has all its files, as the manager does, on a disk that fills up.
	cramped  = "node-3"
	diskSize = "size=1g"
)

var nodes = []string{spared, "node-2", cramped}

// world is the cluster and what surrounds it.
type world struct {
	*harness.Network
	hosts   map[string]*harness.Host
	admin   *client.Client
	users   []user
	origin  *origin
	witness *witness
	// etcd is nil without a standby.
	etcd *clientv3.Client
	// diary lies beside the daemons' logs, and says when each fault struck.
	diary *slog.Logger
}

type user struct {
	name string
	*client.Client
}

func newWorld(t *testing.T, bin, dir string, standby bool) *world {
	network, err := harness.NewNetwork(bin, dir)
	if err != nil {
		t.Fatal(err)
	}
	w := &world{Network: network, hosts: map[string]*harness.Host{}, witness: newWitness()}
	// A cache this small evicts all the time. Later variables win.
	w.Env = append([]string{"BOBBIN_CPUS=4", "BOBBIN_MEMORY=16GiB", "BOBBIN_CACHE_SIZE=8MiB", "BOBBIN_KILL_GRACE=1s", peerMinSize},
		slices.DeleteFunc(os.Environ(), func(v string) bool { return !strings.HasPrefix(v, "BOBBIN_") })...)
	if *soak > 0 {
		// The store's own index grows with the history, until jobs expire as fast as they end.
		w.Env = append(w.Env, "BOBBIN_RETENTION=5m")
	}
	if err := w.start(t, standby); err != nil {
		t.Fatalf("%v\n%s\n%v", err, w.Logs(), w.Stop())
	}
	return w
}

func (w *world) start(t *testing.T, standby bool) (err error) {
	if err := os.Mkdir(filepath.Join(w.Dir, "faults"), 0o700); err != nil {
		return err
	}
	diary, err := os.Create(filepath.Join(w.Dir, "faults", "log"))
	if err != nil {
		return err
	}
	t.Cleanup(func() { diary.Close() })
	w.diary = slog.New(slog.NewTextHandler(diary, nil))
	for _, name := range []string{"manager", cramped} {
		if err := w.mountDisk(t, name); err != nil {
			return err
		}
	}
	for _, name := range append([]string{"manager"}, nodes...) {
		if w.hosts[name], err = w.AddHost(name); err != nil {
			return err
		}
	}
	if w.origin, err = startOrigin(t, w.Desk); err != nil {
		return err
	}
	if err := w.startManagers(t, standby); err != nil {
		return err
	}
	for _, name := range nodes {
		if err := w.witness.listen(t, w.hosts[name]); err != nil {
			return err
		}
		if _, err := w.hosts[name].StartAgent(w.admin); err != nil {
			return err
		}
	}
	for _, name := range []string{"ann", "bob"} {
		if err := w.addUser(t, name); err != nil {
			return err
		}
	}
	return nil
}

func (w *world) startManagers(t *testing.T, standby bool) (err error) {
	var flags []string
	if standby {
		if flags, err = w.startEtcd(t); err != nil {
			return err
		}
	}
	flags = append(flags, fmt.Sprint("--node-lost-after=", lostAfter))
	if w.admin, err = w.hosts["manager"].StartManager(flags...); err != nil || !standby {
		return err
	}
	return w.startStandby(flags)
}

func (w *world) mountDisk(t *testing.T, daemon string) error {
	dir := filepath.Join(w.Dir, daemon)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755,"+diskSize); err != nil {
		return err
	}
	w.Disks = append(w.Disks, dir)
	t.Cleanup(func() {
		if err := unix.Unmount(dir, unix.MNT_DETACH); err != nil {
			t.Error(err)
		}
	})
	return nil
}

// addUser gives the user their own name as the token for the origin's private source.
func (w *world) addUser(t *testing.T, name string) error {
	added, err := w.admin.Users.AddUser(t.Context(), &v1.AddUserRequest{Name: name})
	if err != nil {
		return err
	}
	if _, err := w.admin.Users.ChangeGrants(t.Context(), &v1.ChangeGrantsRequest{Name: name, Grant: []string{"host-network"}}); err != nil {
		return err
	}
	settings, err := config.ReadClient(w.Config())
	if err != nil {
		return err
	}
	settings.Token = added.Token
	manager, err := w.Connect(settings)
	if err != nil {
		return err
	}
	w.users = append(w.users, user{name, manager})
	credential := &v1.Credential{Name: "origin", Type: v1.Credential_HTTP, Prefix: w.origin.url + "private/", Value: name}
	_, err = manager.Users.SetCredential(t.Context(), &v1.SetCredentialRequest{Credential: credential})
	return err
}
