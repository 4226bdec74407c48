package fetch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// git runs the git program for one fetch, with no settings but its own.
type git struct {
	relay *relay
	// url has no user info.
	url, subdirectory string
	home, tree        string
	environment       []string
}

// go-getter hands git the environment of the process, so that belongs to one fetch at a time.
var environmentInUse sync.Mutex

const gitConfig = `[http]
	proxy = http://%s
	extraHeader = %s: %s
[url "%s"]
	insteadOf = https://
[gc]
	auto = 0
[maintenance]
	auto = false
[core]
	fsync = none
[includeIf "gitdir:./tree/.git"]
	path = clone.config
`

func (f *fetch) startGit(ctx context.Context) (*git, error) {
	if _, err := exec.LookPath("git"); err != nil {
		return nil, failure.Errorf(v1.Failure_NODE_FAULT, "git is not installed on this node")
	}
	relay, err := f.startRelay(ctx)
	if err != nil {
		return nil, err
	}
	address := *f.source.URL
	address.User = nil
	g := &git{relay: relay, url: address.String(), subdirectory: f.source.Path, home: f.scratch(), tree: filepath.Join(f.scratch(), "tree")}

	environmentInUse.Lock()
	g.environment = os.Environ()
	err = setEnvironment([]string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + g.home, "TMPDIR=" + g.home, "LC_ALL=C",
		"GIT_CONFIG_NOSYSTEM=1", "GIT_ATTR_NOSYSTEM=1", "GIT_TEMPLATE_DIR=", "GIT_CEILING_DIRECTORIES=" + f.staging,
		"GIT_TERMINAL_PROMPT=0", "GIT_ALLOW_PROTOCOL=http",
	})
	config := fmt.Appendf(nil, gitConfig, relay.address, relayHeader, relay.token, tlsMark)
	if err = errors.Join(err, os.Mkdir(g.home, 0o700), os.WriteFile(filepath.Join(g.home, ".gitconfig"), config, 0o600)); err != nil {
		g.close()
		return nil, nodeFault(err)
	}
	return g, nil
}

func (g *git) close() {
	g.relay.server.Close()
	// These were valid when they were read.
	_ = setEnvironment(g.environment)
	environmentInUse.Unlock()
}

func setEnvironment(variables []string) (err error) {
	os.Clearenv()
	for _, variable := range variables {
		key, value, _ := strings.Cut(variable, "=")
		err = errors.Join(err, os.Setenv(key, value))
	}
	return err
}

// configureClone makes go-getter's clone fetch a commit as well, unless that is "", and only the
// submodules of the subdirectory. It holds for the top repository alone.
func (g *git) configureClone(commit string) error {
	var config string
	if commit != "" {
		config = "[remote \"origin\"]\n\tfetch = +" + commit + ":refs/bobbin/wanted\n"
	}
	if g.subdirectory != "" {
		quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(g.subdirectory)
		config += "[submodule]\n\tactive = \":(literal)" + quoted + "\"\n"
	}
	if err := os.WriteFile(filepath.Join(g.home, "clone.config"), []byte(config), 0o600); err != nil {
		return nodeFault(err)
	}
	return nil
}

func (g *git) run(ctx context.Context, dir string, args ...string) (string, error) {
	command := exec.CommandContext(ctx, "git", args...)
	command.Dir = dir
	output, err := command.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return "", g.explain(g.relay.takeProblem(), fmt.Errorf("%w\n%s", err, exit.Stderr))
	} else if err != nil {
		return "", nodeFault(err)
	}
	return strings.TrimRight(string(output), "\n"), nil
}

// explain prefers the relay's account of a failure to git's.
func (g *git) explain(problem, err error) error {
	if isFinal(problem) {
		if _, statErr := os.Lstat(filepath.Join(g.tree, ".gitmodules")); statErr == nil {
			return fmt.Errorf("a submodule: %w", problem)
		}
		return problem
	} else if problem != nil {
		return startAgain{problem}
	}
	output := strings.ReplaceAll(err.Error(), tlsMark, "https://")
	switch {
	case strings.Contains(output, "No space left on device"), strings.Contains(output, "Disk quota exceeded"):
		return errDiskFull
	case strings.Contains(output, "fatal: transport '"):
		return badSource("a submodule is not reached over HTTP: give it an https:// or a relative URL")
	case strings.Contains(output, "early EOF"), strings.Contains(output, "hung up unexpectedly"):
		return startAgain{errCutShort}
	}
	if _, reason, ok := strings.Cut(output, "fatal: "); ok {
		output, _, _ = strings.Cut(reason, "\n")
	}
	return badSource("git: %s", output)
}
