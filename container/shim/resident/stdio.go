//go:build cgo

package resident

import (
	"io"
	"os"
	"path/filepath"

	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"
)

// stdio gives a container the client's FIFOs themselves, so nothing is copied.
// A stream without a path is /dev/null.
type stdio struct {
	stdin, stdout, stderr string
	// inputWriter keeps the input from ending before the client says so.
	inputWriter *os.File
}

// connect returns a function to call once the container has the files, or has failed.
func (s *stdio) connect(process *libcontainer.Process) (closeOurs func(), err error) {
	var ours []*os.File
	closeOurs = func() {
		for _, file := range ours {
			file.Close()
		}
	}
	if s.stdin != "" {
		if s.inputWriter, err = openFIFO(s.stdin, unix.O_RDWR); err != nil {
			return closeOurs, err
		}
		file, err := openFIFO(s.stdin, unix.O_RDONLY)
		if err != nil {
			return closeOurs, err
		}
		ours, process.Stdin = append(ours, file), file
	}
	for stream, path := range map[*io.Writer]string{&process.Stdout: s.stdout, &process.Stderr: s.stderr} {
		if path == "" {
			continue
		}
		// As a reader too, the container is spared SIGPIPE when the client detaches.
		file, err := openFIFO(path, unix.O_RDWR)
		if err != nil {
			return closeOurs, err
		}
		ours, *stream = append(ours, file), file
	}
	return closeOurs, nil
}

// endInput may be called again, and without an input.
func (s *stdio) endInput() { s.inputWriter.Close() }

// openFIFO avoids os.OpenFile, which would make the container's end non-blocking.
func openFIFO(path string, access int) (*os.File, error) {
	if !filepath.IsAbs(path) {
		return nil, notSupported("log URIs")
	}
	fd, err := unix.Open(path, access|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}
