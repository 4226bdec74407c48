//go:build cgo

// Package resident serves containerd's task API for all containers from one process, and runs them
// through runc's libcontainer.
//
// It outlives containerd. Its own crash loses the exit statuses: containerd then has each container
// cleaned up, from the state that libcontainer keeps in the bundle.
package resident

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/signal"
	"runtime/debug"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runc/libcontainer/exeseal"
	"github.com/opencontainers/runc/libcontainer/seccomp"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/bobbin-run/bobbin/container/shim"
)

const (
	serveCommand = "serve"
	// idleLimit is how long the process stays without containers.
	idleLimit = 5 * time.Minute
	// arrivalLimit is how long one that has been replaced waits for a container that was sent to it.
	arrivalLimit = 3 * time.Second
)

// Run carries out a command from bobbin-shim.
func Run(args []string) error {
	logrus.SetLevel(logrus.ErrorLevel) // libcontainer would repeat its warnings for every container
	switch {
	case len(args) == 4 && args[0] == shim.Launch:
		return serveFromSealedCopy(args[1:])
	case len(args) == 4 && args[0] == serveCommand:
		return serve(args[1], args[2], args[3])
	case len(args) == 3 && args[0] == shim.Clean:
		return cleanAfterCrash(args[1], args[2])
	}
	return errors.New("only bobbin-shim runs this program: give the absolute path of that as the runtime")
}

// serveFromSealedCopy replaces the process with a copy that no container can write to. libcontainer
// would otherwise make one for each container, from a file that an upgrade may have removed.
func serveFromSealedCopy(args []string) error {
	if !seccomp.Enabled {
		return errors.New("this build lacks seccomp: build it with -tags seccomp")
	}
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	info, err := self.Stat()
	if err != nil {
		return err
	}
	sealed, err := exeseal.CloneBinary(self, info.Size(), "bobbin-shimd", os.TempDir())
	if err != nil {
		return err
	}
	defer sealed.Close()
	return unix.Exec(fmt.Sprintf("/proc/self/fd/%d", sealed.Fd()), append([]string{os.Args[0], serveCommand}, args...), os.Environ())
}

func serve(address, namespace, socket string) error {
	unix.Umask(0o022)
	_ = os.WriteFile("/proc/self/comm", []byte("bobbin-shimd"), 0) // only for ps, which would show a number
	// libcontainer passes this on to each container's first process, which then starts fewer threads.
	if err := os.Setenv("GOMAXPROCS", "1"); err != nil {
		return err
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, unix.SIGTERM, unix.SIGINT)

	s, err := newService(newPublisher(os.Getenv("TTRPC_ADDRESS"), namespace))
	if err != nil {
		return err
	}
	server, err := ttrpc.NewServer(ttrpc.WithServerHandshaker(ttrpc.UnixSocketRequireSameUser()), ttrpc.WithUnaryServerInterceptor(containPanic))
	if err != nil {
		return err
	}
	taskapi.RegisterTTRPCTaskService(server, s)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	listener.SetUnlinkOnClose(false) // by then the name may be a successor's
	go func() {
		if err := server.Serve(withoutLog(), listener); !errors.Is(err, ttrpc.ErrServerClosed) {
			logrus.WithError(err).Error("cannot accept connections")
		}
	}()
	fmt.Print(shim.Ready)
	if err := unix.Dup3(unix.Stderr, unix.Stdout, 0); err != nil {
		return err
	}

	stayWhileNeeded(s, address, namespace, socket, stop)
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	s.events.flush(ctx)
	_ = server.Shutdown(ctx) // the last replies have had their time
	return nil
}

// withoutLog silences ttrpc, which reports an error whenever containerd hangs up before a reply.
func withoutLog() context.Context {
	silent := logrus.New()
	silent.SetLevel(logrus.PanicLevel)
	return log.WithLogger(context.Background(), logrus.NewEntry(silent))
}

func containPanic(ctx context.Context, unmarshal ttrpc.Unmarshaler, info *ttrpc.UnaryServerInfo, method ttrpc.Method) (_ any, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			logrus.Errorf("panic in %s: %v\n%s", info.FullMethod, cause, debug.Stack())
			err = status.Errorf(codes.Internal, "bobbin-shimd failed: %v", cause)
		}
	}()
	return method(ctx, unmarshal)
}

// stayWhileNeeded returns when the service has closed and its socket is gone.
func stayWhileNeeded(s *service, address, namespace, socket string, stop <-chan os.Signal) {
	ticks := time.NewTicker(500 * time.Millisecond)
	defer ticks.Stop()
	for stopping := false; ; {
		select {
		case <-ticks.C:
		case <-stop:
			stopping = true
		}
		s.sweep()
		limit := idleLimit
		if stopping || isGone(address) {
			limit = 0
		} else if current, _ := shim.Socket(address, namespace, os.Args[0]); current != socket {
			limit = arrivalLimit
		}
		if unusedFor(socket, limit) && retire(s, socket, limit) {
			return
		}
	}
}

func retire(s *service, socket string, limit time.Duration) bool {
	unlock, err := shim.Lock()
	if err != nil {
		return false
	}
	defer unlock()
	if !unusedFor(socket, limit) || !s.closeIfEmpty() {
		return false
	}
	shim.Remove(socket)
	return true
}

func unusedFor(socket string, limit time.Duration) bool {
	info, err := os.Stat(socket)
	return err != nil || time.Since(info.ModTime()).Abs() >= limit // the clock may have been set back
}

func isGone(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
