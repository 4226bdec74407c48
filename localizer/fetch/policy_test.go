package fetch

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// The dialer's control function is called by hand: nothing is sent.
func TestAddressRules(t *testing.T) {
	for host, class := range map[string]string{
		"127.0.0.1": "loopback", "127.9.9.9": "loopback", "[::1]": "loopback", "0.0.0.0": "loopback", "[::]": "loopback",
		"[::ffff:127.0.0.1]": "loopback", "169.254.7.7": "link-local", "[fe80::1%eth0]": "link-local",
		"[::ffff:169.254.7.7]": "link-local", "10.1.2.3": "", "192.0.2.1": "", "[2001:db8::1]": "",
	} {
		for _, p := range []Policy{{}, {AllowLoopback: true}, {AllowLinkLocal: true}} {
			allowed := class == "" || (class == "loopback" && p.AllowLoopback) || (class == "link-local" && p.AllowLinkLocal)
			equal(t, fmt.Sprintf("%s under %+v", host, p), testGuard(p, 0).control("tcp", host+":80", nil) == nil, allowed)
		}
	}
}

func TestRulesHoldForEveryConnection(t *testing.T) {
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "http://169.254.7.7"+r.RequestURI, http.StatusFound)
	})
	for _, source := range []string{url, "git::" + url + "/r.git", "s3://bucket/key?endpoint=" + url} {
		run(t, newFetcher(t, Policy{}, time.Minute), file(source)).fails(v1.Failure_BAD_SOURCE, "127.0.0.1 is a loopback address")
	}
	for _, source := range []string{url, "git::" + url + "/r.git"} {
		run(t, loopback(t), file(source)).fails(v1.Failure_BAD_SOURCE, "169.254.7.7 is a link-local address")
	}
}

func TestProxy(t *testing.T) {
	proxy := serve(t, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.RequestURI) })
	f := newFetcher(t, Policy{Proxy: proxy, NoProxy: "direct.test"}, time.Minute)
	run(t, f, file("http://origin.test/a?b")).isFile([]byte("http://origin.test/a?b"))
	run(t, f, file("http://direct.test/a")).fails(v1.Failure_SOURCE_UNAVAILABLE, "outside the test")
	run(t, f, file("http://169.254.7.7/")).fails(v1.Failure_BAD_SOURCE, "link-local")
	run(t, f, file("http://link-local.test/")).fails(v1.Failure_BAD_SOURCE, "link-local")
	run(t, f, file("http://2130706433/")).fails(v1.Failure_BAD_SOURCE, "usual form")
	run(t, f, file(proxy)).fails(v1.Failure_BAD_SOURCE, "loopback")

	for _, p := range []Policy{{Proxy: "ftp://proxy.test"}, {CA: "text"}} {
		_, err := p.Transport()
		equal(t, fmt.Sprintf("%+v is refused", p), err != nil, true)
	}
}
