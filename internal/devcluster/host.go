package devcluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"

	"github.com/bobbin-run/bobbin/internal/atomicfile"
	"github.com/bobbin-run/bobbin/internal/config"
)

// CheckHost says what this host lacks for a cluster.
func CheckHost() error {
	for _, program := range []string{"containerd", "containerd-shim-runc-v2", "runc"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("%s is not installed: on Debian or Ubuntu, run `sudo apt-get install containerd runc`", program)
		}
	}
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err != nil {
		if _, err := os.Stat("/sys/fs/cgroup/memory"); err != nil {
			return errors.New("no cgroups are mounted at /sys/fs/cgroup, so tasks cannot be limited: run on a host or a virtual machine, not in a container")
		}
	}
	_, err := config.Sibling("bobbin-executor")
	return err
}

// invoker is the person behind sudo, or else the current user.
type invoker struct {
	uid, gid int
	home     string
}

func findInvoker() invoker {
	if account, err := user.LookupId(os.Getenv("SUDO_UID")); err == nil {
		uid, _ := strconv.Atoi(account.Uid) // numbers, on Linux
		gid, _ := strconv.Atoi(account.Gid)
		return invoker{uid, gid, account.HomeDir}
	}
	uid, err := strconv.Atoi(os.Getenv("SUDO_UID"))
	if err == nil {
		// An account that only a directory service knows: it gets the file in the cluster's directory.
		return invoker{uid: uid, gid: -1}
	}
	home, _ := os.UserHomeDir()
	return invoker{os.Getuid(), os.Getgid(), home}
}

// give writes a private file for the invoker, with any directories that it lacks.
func (i invoker) give(path string, content []byte) error {
	if err := i.mkdir(filepath.Dir(path)); err != nil {
		return err
	}
	if err := atomicfile.Write(path, content, 0o600); err != nil {
		return err
	}
	return os.Lchown(path, i.uid, i.gid)
}

func (i invoker) mkdir(dir string) error {
	if _, err := os.Stat(dir); err == nil {
		return nil
	}
	if err := errors.Join(i.mkdir(filepath.Dir(dir)), os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	return os.Lchown(dir, i.uid, i.gid)
}
