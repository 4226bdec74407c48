package fetch

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/net/http/httpproxy"

	"github.com/bobbin-run/bobbin/api/source"
)

// Policy is what the operator allows sources to reach, and how.
type Policy struct {
	// FileRoots are the directories under which file:// paths may lie.
	FileRoots                     []string
	AllowLoopback, AllowLinkLocal bool
	// Proxy and NoProxy are written like HTTPS_PROXY and NO_PROXY.
	Proxy, NoProxy string
	// CA holds PEM certificates to trust besides the system's.
	CA string
}

// Transport returns a transport that checks every connection after DNS, and fails one on which
// nothing moves for a minute.
func (p Policy) Transport() (*http.Transport, error) {
	return (&guard{Policy: p, stall: stallTimeout, lookup: net.DefaultResolver.LookupNetIP}).transport()
}

// guard makes the connections of one transport.
type guard struct {
	Policy
	stall  time.Duration
	lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)
	// proxy is nil without one.
	proxy *url.URL
}

func (g *guard) transport() (*http.Transport, error) {
	t := &http.Transport{
		DialContext:        g.dial,
		DisableCompression: true,
		// With its own dialer a transport speaks HTTP/1.1, so parallel ranges get a connection each.
		MaxIdleConnsPerHost:    2 * objectsAtOnce,
		MaxResponseHeaderBytes: 1 << 20,
	}
	if g.CA != "" {
		roots, err := x509.SystemCertPool()
		if err != nil {
			return nil, fmt.Errorf("read the system's certificates: %w", err)
		}
		if !roots.AppendCertsFromPEM([]byte(g.CA)) {
			return nil, errors.New("the CA for sources is not a PEM certificate")
		}
		t.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	if g.Proxy == "" {
		return t, nil
	}
	g.proxy, _ = (&httpproxy.Config{HTTPProxy: g.Proxy}).ProxyFunc()(&url.URL{Scheme: "http", Host: "any.invalid"})
	if g.proxy == nil || g.proxy.Hostname() == "" || !slices.Contains([]string{"http", "https"}, g.proxy.Scheme) {
		return nil, errors.New("the proxy must be http://HOST:PORT or https://HOST:PORT")
	}
	choose := (&httpproxy.Config{HTTPProxy: g.Proxy, HTTPSProxy: g.Proxy, NoProxy: g.NoProxy}).ProxyFunc()
	t.Proxy = func(r *http.Request) (*url.URL, error) {
		proxy, err := choose(r.URL)
		// In both cases the dialer sees only the proxy's address, which it lets through.
		if err == nil && (proxy != nil || strings.EqualFold(r.URL.Hostname(), g.proxy.Hostname())) {
			err = g.checkName(r.Context(), r.URL.Hostname())
		}
		return proxy, err
	}
	return t, nil
}

func (g *guard) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: g.stall / 4, Control: g.control}
	if g.proxy != nil && source.Origin(&url.URL{Scheme: g.proxy.Scheme, Host: address}) == source.Origin(g.proxy) {
		dialer.Control = nil
	}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return watchedConn{conn, g.stall}, nil
}

// control runs between the choice of an address and the first packet.
func (g *guard) control(_, address string, _ syscall.RawConn) error {
	target, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	return g.check(target.Addr())
}

var (
	thisNetwork = netip.MustParsePrefix("0.0.0.0/8")
	// Metadata services outside the link-local ranges: AWS's and Google's over IPv6, and Alibaba's.
	metadataServices = []netip.Addr{
		netip.MustParseAddr("fd00:ec2::254"), netip.MustParseAddr("fd20:ce::254"), netip.MustParseAddr("100.100.100.200"),
	}
	// A proxy may read 2130706433 or 0x7f.1 as an address.
	numericHost = regexp.MustCompile(`(?i)(^|\.)(\d+|0x[0-9a-f]*)\.?$`)
)

func (g *guard) check(address netip.Addr) error {
	address = address.Unmap().WithZone("")
	switch {
	case !g.AllowLoopback && (address.IsLoopback() || address.IsUnspecified() || thisNetwork.Contains(address)):
		return badSource("%s is a loopback address, which this node's operator has not allowed for sources (--allow-loopback)", address)
	case !g.AllowLinkLocal && (address.IsLinkLocalUnicast() || slices.Contains(metadataServices, address)):
		return badSource("%s is a link-local address, which this node's operator has not allowed for sources (--allow-link-local)", address)
	}
	return nil
}

// checkName is as much as can be checked of a host that a proxy will connect to.
func (g *guard) checkName(ctx context.Context, host string) error {
	if address, err := netip.ParseAddr(host); err == nil {
		return g.check(address)
	}
	if numericHost.MatchString(host) {
		return badSource("%s is neither a host name nor an address in its usual form", host)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	// Where only the proxy can resolve names, its own rules have to decide.
	addresses, _ := g.lookup(ctx, "ip", host)
	for _, address := range addresses {
		if err := g.check(address); err != nil {
			return err
		}
	}
	return nil
}

// watchedConn fails when nothing moves in either direction. Time in which nobody reads does not count.
type watchedConn struct {
	net.Conn
	stall time.Duration
}

func (c watchedConn) Read(p []byte) (int, error)  { return c.watch(c.Conn.Read, p) }
func (c watchedConn) Write(p []byte) (int, error) { return c.watch(c.Conn.Write, p) }

func (c watchedConn) watch(move func([]byte) (int, error), p []byte) (int, error) {
	if err := c.SetDeadline(time.Now().Add(c.stall)); err != nil {
		return 0, err
	}
	n, err := move(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = stalled(c.stall)
	}
	return n, err
}

func stalled(limit time.Duration) error { return fmt.Errorf("no data for %g s", limit.Seconds()) }
