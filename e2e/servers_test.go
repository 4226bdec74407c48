package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
	"github.com/rogpeppe/go-internal/testscript"
)

const nginxConfig = `daemon off; pid nginx.pid; error_log stderr;
events {}
http {
	log_format short '$request_method $uri $status $body_bytes_sent';
	access_log nginx.log short;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	server { listen %s; root %q; }
}`

// nginx DIR  serves a directory at $NGINX, and logs "METHOD PATH STATUS BYTES" to $WORK/nginx.log
var _ = define("nginx", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 1, "nginx DIR")
	// nginx inherits the socket, so nobody can take its port first, and requests wait until it is up.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	ts.Check(err)
	defer listener.Close()
	socket, err := listener.File()
	ts.Check(err)
	defer socket.Close()
	work := ts.Getenv("WORK")
	ts.Check(os.WriteFile(filepath.Join(work, "nginx.conf"), fmt.Appendf(nil, nginxConfig, listener.Addr(), ts.MkAbs(args[0])), 0o644))
	server := exec.Command("nginx", "-p", work, "-c", "nginx.conf")
	server.Env, server.ExtraFiles = []string{"NGINX=3;"}, []*os.File{socket}
	server.Stderr = worldOf(ts).t.Output()
	ts.Check(server.Start())
	worldOf(ts).atEnd(func() { _, _ = server.Process.Signal(syscall.SIGTERM), server.Wait() })
	ts.Setenv("NGINX", "http://"+listener.Addr().String())
})

// forge DIR [PASSWORD]  serves the git repositories in a directory at $FORGE
var _ = define("forge", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) > 0, "forge DIR [PASSWORD]")
	git, err := exec.LookPath("git")
	ts.Check(err)
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + ts.MkAbs(args[0]), "GIT_HTTP_EXPORT_ALL=1"}}
	ts.Setenv("FORGE", serve(ts, demandPassword(append(args, "")[1], backend)))
})

func demandPassword(password string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, given, _ := r.BasicAuth(); password != "" && given != password {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// s3 start BUCKET ACCESS_KEY  serves a bucket at $S3, to requests that name that key
// s3 put BUCKET KEY FILE      stores an object
var _ = define("s3", func(ts *testscript.TestScript, negated bool, args []string) {
	w := worldOf(ts)
	switch {
	case !negated && len(args) == 3 && args[0] == "start":
		w.buckets = s3mem.New()
		ts.Check(w.buckets.CreateBucket(args[1]))
		store := gofakes3.New(w.buckets).Server()
		ts.Setenv("S3", serve(ts, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !strings.Contains(r.Header.Get("Authorization"), "Credential="+args[2]+"/") {
				http.Error(w, "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", http.StatusForbidden)
				return
			}
			store.ServeHTTP(w, r)
		})))
	case !negated && len(args) == 4 && args[0] == "put" && w.buckets != nil:
		text := ts.ReadFile(args[3])
		metadata := map[string]string{"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
		_, err := w.buckets.PutObject(args[1], args[2], metadata, strings.NewReader(text), int64(len(text)), nil)
		ts.Check(err)
	default:
		need(ts, false, "s3 start BUCKET ACCESS_KEY, and then s3 put BUCKET KEY FILE")
	}
})
