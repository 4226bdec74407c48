// Package health holds the checks that keep work away from a node. Each says what is wrong, or returns "".
// It stores nothing.
package health

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/bobbin-run/bobbin/api/units"
)

const (
	// minFree keeps room for the agent's records, and for the status files of running tasks.
	minFree    = 64 << 20
	maxProblem = 300
)

// Disk checks the directory that holds the agent's state and the tasks' scratch space.
func Disk(dir string) string {
	probe, err := os.CreateTemp(dir, ".probe")
	if err == nil {
		err = errors.Join(probe.Close(), os.Remove(probe.Name()))
	}
	var stat syscall.Statfs_t
	if err == nil {
		err = syscall.Statfs(dir, &stat)
	}
	if err != nil {
		return fmt.Sprintf("cannot write to %s: %v", dir, err)
	}
	if int64(stat.Bavail)*stat.Bsize < minFree {
		return fmt.Sprintf("the disk of %s has less than %s free", dir, units.FormatBytes(minFree))
	}
	return ""
}

// Script runs the operator's program. A line that starts with ERROR, a failing exit or a timeout is a problem.
func Script(ctx context.Context, path string, timeout time.Duration) string {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	command := exec.CommandContext(ctx, path)
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
	// A child that it leaves behind may keep the pipe open.
	command.WaitDelay = time.Second
	output, input := io.Pipe()
	command.Stdout, command.Stderr = input, input
	complaint := make(chan string, 1)
	go func() { complaint <- firstError(output) }()
	err := command.Run()
	input.Close()
	switch line := <-complaint; {
	case line != "":
		return "the health script says: " + line
	case ctx.Err() != nil:
		return fmt.Sprintf("the health script did not end within %s", timeout)
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return fmt.Sprintf("the health script failed: %v", err)
	}
	return ""
}

// firstError reads all of output, and keeps little of it.
func firstError(output io.Reader) (found string) {
	lines, atStart := bufio.NewReader(output), true
	for {
		line, continued, err := lines.ReadLine()
		if err != nil {
			return found
		}
		if found == "" && atStart && strings.HasPrefix(string(line), "ERROR") {
			found = strings.ToValidUTF8(string(line[:min(len(line), maxProblem)]), "\uFFFD")
		}
		atStart = !continued
	}
}
