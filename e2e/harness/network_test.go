package harness

import (
	"context"
	"net"
	"slices"
	"testing"
	"time"
)

func TestHostsReachOnlyEachOther(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	names := func() (all []string) {
		links, err := net.Interfaces()
		check(err)
		for _, link := range links {
			all = append(all, link.Name)
		}
		return all
	}
	n, err := NewNetwork("", t.TempDir())
	check(err)
	defer func() { check(n.Stop()) }()
	server, err := n.AddHost("server")
	check(err)
	listener, err := server.Listen(0)
	check(err)
	defer listener.Close()
	reach := func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		conn, err := n.Desk.Dial(ctx, "tcp", listener.Addr().String())
		if err == nil {
			conn.Close()
		}
		return err
	}
	check(Eventually(reach))
	check(server.Cut())
	if reach() == nil {
		t.Error("a host was reached with its link cut")
	}
	check(server.Heal())
	check(Eventually(reach))

	routes, err := server.Command(t.Context(), "ip", "-4", "route", "show", "default").Output()
	if err != nil || len(routes) > 0 || slices.Contains(names(), "switch") {
		t.Errorf("the network is not closed: default routes %q (%v), this machine's links %v", routes, err, names())
	}
}
