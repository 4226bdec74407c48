//go:build cgo

package resident

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/containerd/containerd/api/types/runc/options"
	_ "github.com/opencontainers/cgroups/devices" // enforces the rules for devices
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/anypb"
)

// load turns the bundle's config.json into libcontainer's terms, as the runc command does.
func (b bundle) load(id string, runtimeOptions *anypb.Any) (*configs.Config, *libcontainer.Process, error) {
	var runc options.Options
	if runtimeOptions.MessageIs(&runc) {
		if err := runtimeOptions.UnmarshalTo(&runc); err != nil {
			return nil, nil, err
		}
	}
	if runc.SystemdCgroup || runc.BinaryName != "" {
		return nil, nil, notSupported("systemd's cgroups or another runc")
	}
	spec, err := b.readSpec()
	if err != nil {
		return nil, nil, err
	}
	config, err := specconv.CreateLibcontainerConfig(&specconv.CreateOpts{
		CgroupName: id, Spec: spec, NoPivotRoot: runc.NoPivotRoot, NoNewKeyring: runc.NoNewKeyring,
	})
	if err != nil {
		return nil, nil, err
	}
	// specconv ends the labels with the working directory as the bundle, for hooks to read.
	config.Labels[len(config.Labels)-1] = "bundle=" + string(b)
	process, err := newProcess(spec.Process)
	return config, process, err
}

// readSpec makes paths absolute, which specconv would take from the working directory.
func (b bundle) readSpec() (*specs.Spec, error) {
	dir, err := filepath.EvalSymlinks(string(b))
	if err != nil {
		return nil, err
	}
	data, err := os.ReadFile(filepath.Join(dir, "config.json"))
	if err != nil {
		return nil, err
	}
	var spec specs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return nil, fmt.Errorf("read config.json: %w", err)
	}
	if spec.Root == nil || spec.Process == nil || len(spec.Process.Args) == 0 || !filepath.IsAbs(spec.Process.Cwd) {
		return nil, errors.New("config.json needs a root, a command and an absolute working directory")
	}
	if spec.Process.Terminal {
		return nil, notSupported("terminals")
	}
	if !filepath.IsAbs(spec.Root.Path) {
		spec.Root.Path = filepath.Join(dir, spec.Root.Path)
	}
	for i, m := range spec.Mounts {
		if isBind := slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind"); isBind && !filepath.IsAbs(m.Source) {
			spec.Mounts[i].Source = filepath.Join(dir, m.Source)
		}
	}
	return &spec, nil
}

// newProcess sets what specconv leaves out of the container's configuration.
func newProcess(p *specs.Process) (*libcontainer.Process, error) {
	process := &libcontainer.Process{
		Init: true, Args: p.Args, Env: p.Env, Cwd: p.Cwd, UID: int(p.User.UID), GID: int(p.User.GID),
		Label: p.SelinuxLabel, AppArmorProfile: p.ApparmorProfile, NoNewPrivileges: &p.NoNewPrivileges,
		LogLevel: strconv.Itoa(int(logrus.ErrorLevel)),
	}
	for _, group := range p.User.AdditionalGids {
		process.AdditionalGroups = append(process.AdditionalGroups, int(group))
	}
	for _, limit := range p.Rlimits {
		resource, ok := rlimits[limit.Type]
		if !ok {
			return nil, fmt.Errorf("config.json has the unknown limit %q", limit.Type)
		}
		process.Rlimits = append(process.Rlimits, configs.Rlimit{Type: resource, Soft: limit.Soft, Hard: limit.Hard})
	}
	return process, nil
}

// keepLockedMemoryLimit gives a container the limit that this process started with. Loading a
// device filter for cgroup v2 can lift the process's own, which later containers would inherit.
func keepLockedMemoryLimit(process *libcontainer.Process, limit unix.Rlimit) {
	if !slices.ContainsFunc(process.Rlimits, func(l configs.Rlimit) bool { return l.Type == unix.RLIMIT_MEMLOCK }) {
		process.Rlimits = append(process.Rlimits, configs.Rlimit{Type: unix.RLIMIT_MEMLOCK, Soft: limit.Cur, Hard: limit.Max})
	}
}

var rlimits = map[string]int{
	"RLIMIT_AS":         unix.RLIMIT_AS,
	"RLIMIT_CORE":       unix.RLIMIT_CORE,
	"RLIMIT_CPU":        unix.RLIMIT_CPU,
	"RLIMIT_DATA":       unix.RLIMIT_DATA,
	"RLIMIT_FSIZE":      unix.RLIMIT_FSIZE,
	"RLIMIT_LOCKS":      unix.RLIMIT_LOCKS,
	"RLIMIT_MEMLOCK":    unix.RLIMIT_MEMLOCK,
	"RLIMIT_MSGQUEUE":   unix.RLIMIT_MSGQUEUE,
	"RLIMIT_NICE":       unix.RLIMIT_NICE,
	"RLIMIT_NOFILE":     unix.RLIMIT_NOFILE,
	"RLIMIT_NPROC":      unix.RLIMIT_NPROC,
	"RLIMIT_RSS":        unix.RLIMIT_RSS,
	"RLIMIT_RTPRIO":     unix.RLIMIT_RTPRIO,
	"RLIMIT_RTTIME":     unix.RLIMIT_RTTIME,
	"RLIMIT_SIGPENDING": unix.RLIMIT_SIGPENDING,
	"RLIMIT_STACK":      unix.RLIMIT_STACK,
}
