package harness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// namespace is a network namespace without a name: it ends when this file and its last process have.
type namespace struct{ *os.File }

func newNamespace() (ns namespace, err error) {
	err = onSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace, which needs root: %w", err)
		}
		ns.File, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	return ns, err
}

// onSpareThread lets work change its thread's network namespace, and then changes it back.
func onSpareThread(work func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err != nil {
			done <- err
			return
		}
		defer home.Close()
		err = work()
		back := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET)
		if back == nil { // otherwise the thread ends with the goroutine
			runtime.UnlockOSThread()
		}
		done <- errors.Join(err, back)
	}()
	return <-done
}

// do runs work inside. The sockets that it opens stay there.
func (ns namespace) do(work func() error) error {
	return onSpareThread(func() error {
		if err := unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return work()
	})
}

func (ns namespace) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.Fd()) }

// enter returns the arguments of nsenter. It keeps the mount namespace, which an agent must share with containerd.
func (ns namespace) enter(argv ...string) []string {
	return append([]string{"--net=" + ns.path(), "--"}, argv...)
}

// ip runs commands of ip(8) inside.
func (ns namespace) ip(commands ...string) error {
	ip := exec.Command("nsenter", ns.enter("ip", "-batch", "-")...)
	ip.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if output, err := ip.CombinedOutput(); err != nil {
		return fmt.Errorf("ip %q: %w: %s", commands, err, output)
	}
	return nil
}
