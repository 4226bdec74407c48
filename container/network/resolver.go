package network

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
)

// resolverFiles are tried in order. The second lists the servers behind systemd's 127.0.0.53.
var resolverFiles = []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"}

type resolver struct {
	servers []string
	// settings are the lines that name no server.
	settings string
}

// ResolvConf returns a container's /etc/resolv.conf.
func (b Bridge) ResolvConf() ([]byte, error) {
	r, err := b.resolver()
	return []byte("nameserver " + strings.Join(r.servers, "\nnameserver ") + "\n" + r.settings), err
}

func (b Bridge) resolver() (resolver, error) {
	for _, server := range b.DNS {
		if !reachable(server) {
			return resolver{}, fmt.Errorf("the name server %q is not an IPv4 address beyond loopback", server)
		}
	}
	if len(b.DNS) > 0 {
		return resolver{servers: b.DNS}, nil
	}
	for _, path := range resolverFiles {
		text, _ := os.ReadFile(path) // a host may lack either
		if r := parseResolver(string(text)); len(r.servers) > 0 {
			return r, nil
		}
	}
	return resolver{}, errors.New("/etc/resolv.conf names no IPv4 name server beyond loopback: give the agent one for the bridge")
}

func parseResolver(text string) (r resolver) {
	for line := range strings.Lines(text) {
		switch words := strings.Fields(line); {
		case len(words) < 2:
		case words[0] == "nameserver" && reachable(words[1]):
			r.servers = append(r.servers, words[1])
		case words[0] == "search" || words[0] == "domain" || words[0] == "options":
			r.settings += strings.Join(words, " ") + "\n"
		}
	}
	return r
}

func reachable(server string) bool {
	address, err := netip.ParseAddr(server)
	return err == nil && address.Is4() && !address.IsLoopback() && !address.IsUnspecified()
}
