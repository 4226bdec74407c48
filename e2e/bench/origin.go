package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// connectionLimit, in bytes a second, is about what one connection to an object store gives.
	connectionLimit = 100_000_000
	latency         = 50 * time.Millisecond
)

const nginxConfig = `daemon off;
user root;
error_log stderr;
pid nginx.pid;
events {}
http {
	log_format sizes $body_bytes_sent;
	access_log access.log sizes;
	sendfile on;
	server { listen %s; listen %s; root %q; }
}
`

// origin is nginx, serving the inputs under three base URLs.
type origin struct {
	fast, limited, distant string
	log                    string
}

func (b *bench) startOrigin() (*origin, error) {
	fast, fastSocket, err := listen()
	if err != nil {
		return nil, err
	}
	defer fastSocket.Close()
	limited, limitedSocket, err := listen()
	if err != nil {
		return nil, err
	}
	defer limitedSocket.Close()
	// The kernel paces each connection. nginx's limit_rate lets the first second of every request
	// through at once, so a client that asks for small ranges would hardly be limited.
	if err := unix.SetsockoptInt(int(limitedSocket.Fd()), unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE, connectionLimit); err != nil {
		return nil, fmt.Errorf("limit the origin's connections: %w", err)
	}
	config := fmt.Appendf(nil, nginxConfig, fast, limited, b.inputs.dir)
	if err := os.WriteFile(filepath.Join(b.dir, "nginx.conf"), config, 0o644); err != nil {
		return nil, err
	}
	nginx := exec.Command("nginx", "-p", b.dir, "-c", "nginx.conf")
	nginx.Env, nginx.ExtraFiles = []string{"NGINX=3;4;"}, []*os.File{fastSocket, limitedSocket}
	if err := b.startDaemon(nginx); err != nil {
		return nil, err
	}
	distant := httptest.NewServer(delayed(httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: fast})))
	b.atEnd(func() error { distant.Close(); return nil })
	return &origin{"http://" + fast + "/", "http://" + limited + "/", distant.URL + "/", filepath.Join(b.dir, "access.log")}, nil
}

func listen() (address string, socket *os.File, err error) {
	var plain net.ListenConfig
	plain.SetMultipathTCP(false) // such a socket cannot be paced
	listener, err := plain.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	defer listener.Close()
	socket, err = listener.(*net.TCPListener).File()
	return listener.Addr().String(), socket, err
}

func delayed(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(latency)
		next.ServeHTTP(w, r)
	})
}

// startDaemon runs a server until the case ends.
func (b *bench) startDaemon(command *exec.Cmd) error {
	var complaint strings.Builder
	// In a group of its own, it outlives a Ctrl-C until its clients have cleaned up.
	command.Stderr, command.SysProcAttr = &complaint, &syscall.SysProcAttr{Setpgid: true}
	if err := command.Start(); err != nil {
		return err
	}
	b.atEnd(func() error {
		err := errors.Join(command.Process.Signal(syscall.SIGTERM), command.Wait())
		// One that has only just started has no handler for the signal yet.
		if err != nil && command.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGTERM {
			return fmt.Errorf("%s: %w: %s", command.Path, err, &complaint)
		}
		return nil
	})
	return nil
}

// traffic counts the responses that had a body, and their bytes.
type traffic struct{ downloads, bytes int }

// watch runs work, and raises most to the traffic that it caused.
func (o *origin) watch(most *traffic, work func() error) func() error {
	return func() error {
		if err := cmp.Or(os.Truncate(o.log, 0), work()); err != nil {
			return err
		}
		text, err := os.ReadFile(o.log)
		if err != nil {
			return err
		}
		var seen traffic
		for line := range strings.FieldsSeq(string(text)) {
			size, err := strconv.Atoi(line)
			if err != nil {
				return fmt.Errorf("nginx's access log: %w", err)
			}
			seen = traffic{seen.downloads + min(size, 1), seen.bytes + size}
		}
		*most = traffic{max(most.downloads, seen.downloads), max(most.bytes, seen.bytes)}
		return nil
	}
}
