package fetch

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strings"
	"sync"

	"github.com/bobbin-run/bobbin/api/source"
)

const (
	// Git is told to write https:// as this, so that it needs no tunnel through the relay.
	tlsMark     = "http://https.invalid/"
	relayHeader = "X-Bobbin-Relay"
)

// relay is the proxy through which git makes all its requests. So the address rules, the node's proxy
// and CA, and the stall timeout hold for git too, and git never sees a credential.
type relay struct {
	*session
	server  *http.Server
	address string
	// token keeps the node's other processes out.
	token string

	mu sync.Mutex
	// problem is the latest request's failure, which says more than git's output does.
	problem error
}

func (s *session) startRelay(ctx context.Context) (*relay, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nodeFault(err)
	}
	r := &relay{session: s, address: listener.Addr().String(), token: rand.Text()}
	quiet := log.New(io.Discard, "", 0)
	r.server = &http.Server{
		ErrorLog: quiet, ReadHeaderTimeout: s.limits.stall, BaseContext: func(net.Listener) context.Context { return ctx },
		Handler: r.admit(&httputil.ReverseProxy{
			ErrorLog: quiet, Transport: r, FlushInterval: -1, Rewrite: func(*httputil.ProxyRequest) {},
		}),
	}
	// Serve ends when the server is closed.
	go func() { _ = r.server.Serve(listener) }()
	return r, nil
}

func (r *relay) admit(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Method == http.MethodConnect || subtle.ConstantTimeCompare([]byte(request.Header.Get(relayHeader)), []byte(r.token)) != 1 {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		// The answer may start before the transport has seen the end of the request.
		_ = http.NewResponseController(w).EnableFullDuplex()
		next.ServeHTTP(w, request)
	})
}

// RoundTrip sends one of git's requests on.
func (r *relay) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	if rest, ok := strings.CutPrefix(request.URL.String(), tlsMark); ok {
		var err error
		if request.URL, err = url.Parse("https://" + rest); err != nil {
			return nil, r.note(badSource("git was led to a URL that is not valid"))
		}
	}
	request.Host = ""
	request.Header.Del(relayHeader)
	r.authorize(request)
	answer, err := r.send(request)
	if r.note(err) != nil {
		return nil, err
	}
	if answer.StatusCode >= http.StatusBadRequest {
		_ = r.note(statusError(answer, ""))
	}
	if location, err := answer.Location(); err == nil && location.Scheme == "https" {
		answer.Header.Set("Location", tlsMark+strings.TrimPrefix(location.String(), "https://"))
	}
	answer.Body = relayedBody{metered{answer.Body, r.meter}, r}
	return answer, nil
}

var gitEndpoint = regexp.MustCompile(`/(info/refs|git-upload-pack)$`)

func (r *relay) authorize(request *http.Request) {
	user, password := r.secret.Username, r.secret.Password
	repository := url.URL{Scheme: request.URL.Scheme, Host: request.URL.Host, Path: gitEndpoint.ReplaceAllString(request.URL.Path, "")}
	switch written := r.source.URL.User; {
	case user+password != "" && r.maySeeSecret(&repository, "git::"):
	case written != nil && r.sameOrigin(request.URL):
		user = written.Username()
		password, _ = written.Password()
	default:
		return
	}
	request.Header.Set("Authorization", source.BasicAuthorization(user, password))
}

func (r *relay) note(problem error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.problem = problem
	return problem
}

// takeProblem returns the latest request's failure once.
func (r *relay) takeProblem() (problem error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	problem, r.problem = r.problem, nil
	return problem
}

type relayedBody struct {
	io.ReadCloser
	relay *relay
}

func (b relayedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && !isEnd(err) && !errors.Is(err, context.Canceled) {
		_ = b.relay.note(err)
	}
	return n, err
}
