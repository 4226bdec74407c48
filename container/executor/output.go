package executor

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/container/logfile"
)

// output copies two pipes to the logs. The task gets pipes, not the files, so that it can reopen
// /dev/stdout, and cannot seek, truncate or pass the limit.
type output struct {
	stdout, stderr int // the task's ends
	stop           int // closed when the task has no process left
	done           chan error
}

const (
	stopPipe = 2
	// maxPipeSize is the most that an unprivileged process can make a pipe hold, by default.
	maxPipeSize = 1 << 20
)

func captureOutput(logs *logfile.Writer) (*output, error) {
	var polled [3]unix.PollFd
	var writeEnds [3]int
	for i := range polled {
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return nil, err
		}
		if err := unix.SetNonblock(ends[0], true); err != nil {
			return nil, err
		}
		polled[i], writeEnds[i] = unix.PollFd{Fd: int32(ends[0]), Events: unix.POLLIN}, ends[1]
	}
	o := &output{stdout: writeEnds[0], stderr: writeEnds[1], stop: writeEnds[stopPipe], done: make(chan error)}
	go func() { o.done <- copyPipes(polled[:], logs) }()
	return o, nil
}

// finish copies what is still in the pipes, and returns the first error of the whole copy.
func (o *output) finish() error {
	unix.Close(o.stop)
	return <-o.done
}

// copyPipes does not wait for the end of the pipes, which a process outside could hold open.
// After a failed write it goes on reading, so that the task is not blocked.
func copyPipes(polled []unix.PollFd, logs *logfile.Writer) (failed error) {
	buf := make([]byte, 64<<10)
	copyOnce := func(stream int) int {
		n, _ := unix.Read(int(polled[stream].Fd), buf) // fails only when empty
		if n > 0 && failed == nil {
			failed = logs.Append(stream, buf[:n])
		}
		return n
	}
	for polled[stopPipe].Revents == 0 {
		if _, err := unix.Poll(polled, -1); err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		for stream := range stopPipe {
			if polled[stream].Revents != 0 {
				copyOnce(stream)
			}
		}
	}
	for stream := range stopPipe {
		for copied, n := 0, 1; n > 0 && copied < 16*maxPipeSize; copied += n {
			n = copyOnce(stream)
		}
	}
	return failed
}
