// Package host checks that a Linux host can be a node. `bobbin doctor` makes all of its checks, and the
// daemons some of them when they start. It stores nothing.
package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/container/containerd"
	"github.com/bobbin-run/bobbin/internal/config"
	"github.com/bobbin-run/bobbin/internal/doctor"
	"github.com/bobbin-run/bobbin/internal/privatecontainerd"
	"github.com/bobbin-run/bobbin/localizer/worker"
)

// Settings are those of an agent.
type Settings struct {
	Dir       string
	CacheDirs []string
	Runtime   containerd.Config
	// Dev says that the host is no node, so that only `bobbin dev` would run here, with a containerd of its own.
	Dev bool
}

// All makes every check.
func All(ctx context.Context, s Settings) []doctor.Finding {
	findings := []doctor.Finding{programs(s.Runtime.Runtime)}
	if s.Dev {
		findings = append(findings, containerdInstalled())
	} else {
		findings = append(findings, containerdAnswers(ctx, s.Runtime))
	}
	findings = append(findings, cgroups(), overlayfs(), loopDevices(s.Runtime))
	findings = append(findings, disks(s)...)
	findings = append(findings, extras(s.Runtime)...)
	if !s.Dev {
		findings = append(findings, membership(ctx, s.Dir)...)
	}
	return findings
}

// ForDev says why `bobbin dev` cannot run. Its agents check the rest.
func ForDev() error { return cmp.Or(containerdInstalled().Err(), cgroups().Err()) }

// ForAgent says why no task could ever run, and logs what only some would miss.
// containerd, the disks and the manager may all come back, so the agent watches those as it runs.
func ForAgent(runtime containerd.Config) error {
	for _, finding := range append(extras(runtime), overlayfs()) {
		if finding.Status != doctor.OK {
			slog.Warn(finding.Detail, "fix", finding.Fix)
		}
	}
	return cmp.Or(programs(runtime.Runtime).Err(), cgroups().Err(), loopDevices(runtime).Err())
}

// needsRoot is the finding of a check that this user may not make.
func needsRoot(check doctor.Check, err error) (doctor.Finding, bool) {
	return check.Warn("only root can check this", "run `sudo bobbin doctor`"), errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0
}

// split parts a message that ends with what to do.
func split(err error) (detail, fix string) {
	detail, fix, _ = strings.Cut(err.Error(), ": ")
	return detail, fix
}

func programs(shim string) doctor.Finding {
	const check doctor.Check = "programs"
	names := []string{"bobbin-executor", worker.Name}
	if shim == "" {
		names = append(names, "bobbin-shim", "bobbin-shimd")
	}
	for _, name := range names {
		if _, err := config.Sibling(name); err != nil {
			return check.Fail(split(err))
		}
	}
	return check.Pass("found %s", strings.Join(names, ", "))
}

const containerdCheck doctor.Check = "containerd"

func containerdInstalled() doctor.Finding {
	if err := privatecontainerd.Installed(); err != nil {
		return containerdCheck.Fail(split(err))
	}
	return containerdCheck.Pass("installed with runc, so `bobbin dev` can start its own")
}

func containerdAnswers(ctx context.Context, runtime containerd.Config) doctor.Finding {
	if finding, ok := needsRoot(containerdCheck, unix.Access(runtime.Address, unix.W_OK)); ok {
		return finding
	}
	ctx, cancel := context.WithTimeout(ctx, doctor.Patience)
	defer cancel()
	version, err := containerd.Version(ctx, runtime)
	if err != nil {
		if _, missing := exec.LookPath("containerd"); missing != nil {
			return containerdInstalled()
		}
		return containerdCheck.Fail("it does not answer at "+runtime.Address, "run `sudo systemctl enable --now containerd`, or name its socket with --containerd")
	}
	if older(version, 1, 6) {
		return containerdCheck.Fail("version "+version+" is too old", "install containerd 1.6 or later")
	}
	return containerdCheck.Pass("%s answers at %s", version, runtime.Address)
}

// older is false for a version that has no numbers, as a build from source may.
func older(version string, wantMajor, wantMinor int) bool {
	var major, minor int
	_, err := fmt.Sscanf(strings.TrimPrefix(version, "v"), "%d.%d", &major, &minor)
	return err == nil && cmp.Or(major-wantMajor, minor-wantMinor) < 0
}

// extras are what only some jobs need.
func extras(runtime containerd.Config) []doctor.Finding {
	const cni doctor.Check = "CNI"
	bridge := cni.Pass("the plugins and nft are installed, so `network: bridge` works")
	if err := runtime.CheckBridge(); err != nil {
		detail, fix := split(err)
		bridge = cni.Warn("tasks cannot have `network: bridge`, since "+detail, cmp.Or(fix, "correct --bridge-subnet or --bridge-dns"))
	}
	return []doctor.Finding{git(), bridge}
}

func git() doctor.Finding {
	const check doctor.Check = "git"
	path, err := exec.LookPath("git")
	if err != nil {
		return check.Warn("git is not installed, so git sources fail", "install the package git")
	}
	return check.Pass("%s", path)
}
