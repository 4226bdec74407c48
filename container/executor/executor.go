// Package executor is process 1 of a container. It runs one command, reaps orphans, passes on
// signals, ends what the command left running, and writes the logs and the exit status to files.
// It needs neither the agent nor containerd for that, so results survive a crash of both.
//
// It runs as the task's user, with no privileges. Every container pays for its start-up and memory:
// keep its imports few.
package executor

import (
	"errors"
	"io"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/container/logfile"
)

// Threads bounds the executor's own share of a container's limit on processes.
const Threads = 12

// Main runs the request in Handover, and returns the executor's exit code.
func Main() int {
	if os.Getpid() != 1 {
		os.Stderr.WriteString("bobbin-executor runs only as process 1 of a container: use bobbin run\n")
		return 2
	}
	// Signals are caught before the request is read, and a kill withdraws the request before it
	// signals, so no kill is missed.
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2)

	files, err := takeFiles()
	if err != nil {
		return fault("open its files", err).ExitCode()
	}
	// Room for the status, in case the task fills the disk. Without it, the write below reports.
	_ = unix.Fallocate(int(files[StatusFile].Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 4096)
	status := run(files, signals)
	if _, err := files[StatusFile].Write(status.Encode()); err != nil {
		return fault("write the status", err).ExitCode()
	}
	return status.ExitCode()
}

func fault(action string, err error) Status {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		err = pathErr.Err
	}
	return Status{Outcome: Fault, Message: "the container could not " + action + ": " + err.Error()}
}

func takeFiles() (map[string]*os.File, error) {
	files := map[string]*os.File{}
	for _, name := range Files {
		path := Handover + "/" + name
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
		files[name] = file
	}
	return files, nil
}

func run(files map[string]*os.File, signals <-chan os.Signal) Status {
	data, err := io.ReadAll(files[RequestFile])
	if err != nil {
		return fault("read its command", err)
	}
	request, ok := parseRequest(data)
	if !ok {
		return Status{Outcome: Signalled, Code: int(unix.SIGTERM)}
	}
	reserveThreads()
	logs := logfile.NewWriter(files[logfile.StreamFiles[0]], files[logfile.StreamFiles[1]], files[logfile.CutsFile], request.LogLimit)
	output, err := captureOutput(logs)
	if err != nil {
		return fault("capture output", err)
	}
	restore := preferChildrenForOOM()
	// This closes ptrace and /proc/1/fd to the task, although it has the same user.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fault("protect its files", err)
	}
	pid, status := launch(request, output.stdout, output.stderr)
	restore()
	if pid == 0 {
		return status
	}
	go func() {
		for sig := range signals {
			_ = unix.Kill(-pid, sig.(syscall.Signal)) // fails only when the group has ended
		}
	}()

	status = reapUntil(pid)
	status.OutOfMemory = status.ExitCode() != 0 && KilledForMemory("/sys/fs/cgroup", "")
	endLeftovers()
	if err := output.finish(); err != nil && status.ExitCode() == 0 {
		return fault("write the task's log", err)
	}
	return status
}

// reserveThreads makes the runtime start now every thread that it can need. A task may use up the
// container's processes, and a Go program that cannot start a thread dies.
func reserveThreads() {
	const needed = 4 // to copy output, to receive signals, to pass them on, and one for the scheduler
	var locked sync.WaitGroup
	locked.Add(needed)
	for range needed {
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		}()
	}
	locked.Wait()
}

// reapUntil reaps children, adopted ones too, until pid ends.
func reapUntil(pid int) Status {
	for {
		var ws unix.WaitStatus
		ended, err := unix.Wait4(-1, &ws, unix.WALL, nil)
		switch {
		case err != nil && !errors.Is(err, unix.EINTR):
			return fault("wait for the program", err)
		case ended != pid:
		case ws.Signaled():
			return Status{Outcome: Signalled, Code: int(ws.Signal())}
		case ws.Exited():
			return Status{Outcome: Exited, Code: ws.ExitStatus()}
		}
	}
}

func endLeftovers() {
	// One call is enough: the kernel lets no fork finish in a process with a fatal signal pending.
	_ = unix.Kill(-1, unix.SIGKILL) // fails when there are none
	for {
		if _, err := unix.Wait4(-1, nil, unix.WALL, nil); errors.Is(err, unix.ECHILD) {
			return
		}
	}
}
