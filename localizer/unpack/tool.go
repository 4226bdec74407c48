package unpack

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// tool is a decoder in a process of its own. If this process dies, so does that one, of a closed pipe.
type tool struct {
	cmd       *exec.Cmd
	output    *os.File
	complaint firstBytes
	feeding   sync.WaitGroup
}

func (u *run) startTool(program string, args []string, in io.Reader) (io.ReadCloser, error) {
	t := &tool{cmd: exec.CommandContext(u.ctx, program, args...)}
	stdin, feed, err := os.Pipe()
	if err != nil {
		return nil, t.cannotRun(err)
	}
	defer stdin.Close()
	output, stdout, err := os.Pipe()
	if err != nil {
		feed.Close()
		return nil, t.cannotRun(err)
	}
	defer stdout.Close()
	widenPipe(feed)
	widenPipe(output)
	// An empty environment keeps settings such as XZ_OPT out.
	t.output, t.cmd.Stdin, t.cmd.Stdout, t.cmd.Stderr, t.cmd.Env = output, stdin, stdout, &t.complaint, []string{}
	if err := t.cmd.Start(); err != nil {
		feed.Close()
		output.Close()
		return nil, t.cannotRun(err)
	}
	t.feeding.Go(func() {
		defer feed.Close()
		// A failed read has failed the run, and a failed write shows in the exit status.
		_, _ = io.Copy(struct{ io.Writer }{feed}, in)
	})
	return t, nil
}

func (t *tool) cannotRun(err error) error {
	return failure.Errorf(v1.Failure_NODE_FAULT, "the decoder %s failed: %v", filepath.Base(t.cmd.Path), err)
}

// Read ends only when the program has, so the end vouches for the stream's checks.
func (t *tool) Read(p []byte) (int, error) {
	n, err := t.output.Read(p)
	if err == nil {
		return n, nil
	} else if !isEOF(err) {
		return n, t.cannotRun(err)
	}
	if err = t.cmd.Wait(); err == nil {
		return n, io.EOF
	}
	complaint := strings.ToLower(string(t.complaint))
	says := func(words string) bool { return strings.Contains(complaint, words) }
	switch exit, ok := errors.AsType[*exec.ExitError](err); {
	case !ok, !exit.Exited(), says("allocate"), says("error while loading"):
		return n, t.cannotRun(err)
	case says("memory usage limit"):
		return n, errWindow
	case says("unexpected"):
		return n, io.ErrUnexpectedEOF
	}
	return n, errors.New("it fails its checksum or cannot be decoded")
}

func (t *tool) Close() error {
	if t.cmd.ProcessState == nil {
		_ = t.cmd.Process.Kill()
		_ = t.cmd.Wait()
	}
	t.feeding.Wait()
	return t.output.Close()
}

// firstBytes keeps the start of what is written to it.
type firstBytes []byte

func (b *firstBytes) Write(p []byte) (int, error) {
	const most = 512
	*b = append(*b, p[:min(len(p), most-len(*b))]...)
	return len(p), nil
}
