// Package network gives containers a way out, and nothing else: no way to each other, to the host or
// to link-local addresses, and no way in.
//
// Each node on a host has a bridge, a block of addresses and an nftables table of its own, made when
// its first container needs them. They live in the kernel, where they outlast the agent, and are
// made again after a reboot. Only the leases of addresses are on disk.
package network

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// prefix starts the name of every node's bridge and table.
const prefix = "bobbin-"

// Bridge is one node's network. It holds no state, and is safe for concurrent use.
type Bridge struct {
	// Owner tells this node from others on the host. Its first eight characters count.
	Owner string
	// Dir holds the leases.
	Dir string
	// PluginDirs hold the CNI plugins bridge and host-local.
	PluginDirs []string
	// Subnet is an IPv4 range, of which the node takes a block that the host has no route to.
	Subnet string
	// DNS replaces the host's name servers.
	DNS []string
}

func (b Bridge) name() string { return prefix + b.Owner[:min(len(b.Owner), 8)] }

// Check returns what keeps the node from attaching containers. It changes nothing.
func (b Bridge) Check() error {
	for _, plugin := range []string{"bridge", "host-local"} {
		if !slices.ContainsFunc(b.PluginDirs, func(dir string) bool { return unix.Access(dir+"/"+plugin, unix.X_OK) == nil }) {
			return fmt.Errorf("the CNI plugin %q is not in %s: install containernetworking-plugins", plugin, strings.Join(b.PluginDirs, " or "))
		}
	}
	if _, err := exec.LookPath("nft"); err != nil {
		return errors.New("the program nft is missing: install nftables")
	}
	if _, err := b.pool(); err != nil {
		return err
	}
	_, err := b.resolver()
	return err
}

func (b Bridge) pool() (netip.Prefix, error) {
	pool, err := netip.ParsePrefix(b.Subnet)
	if err != nil || !pool.Addr().Is4() || pool.Bits() < 8 || pool.Bits() > 29 {
		return pool, fmt.Errorf("the bridge's subnet %q is not an IPv4 range from /8 to /29, such as 10.213.0.0/16", b.Subnet)
	}
	return pool.Masked(), nil
}

// lockHost makes the host's nodes take turns at its addresses, rules and forwarding.
func lockHost() (unlock func(), _ error) {
	file, err := os.OpenFile("/run/bobbin-network.lock", os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); err != nil {
		file.Close()
		return nil, os.NewSyscallError("flock", err)
	}
	return func() { file.Close() }, nil
}

// settled repeats a listing that a change to the host's interfaces has interrupted.
func settled[T any](list func() ([]T, error)) (items []T, err error) {
	for range 100 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// link returns nil if the bridge does not exist.
func (b Bridge) link() (netlink.Link, error) {
	link, err := netlink.LinkByName(b.name())
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return nil, nil
	}
	return link, err
}

// ensure makes what is missing of the bridge, and returns its address.
func (b Bridge) ensure() (gateway netip.Prefix, _ error) {
	unlock, err := lockHost()
	if err != nil {
		return gateway, err
	}
	defer unlock()
	link, err := b.link()
	if err != nil {
		return gateway, err
	}
	if link == nil {
		// Without a hardware address of its own, a bridge changes it as ports come and go.
		hardware := net.HardwareAddr{2, 0, 0, 0, 0, 0}
		rand.Read(hardware[1:])
		link = &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: b.name(), HardwareAddr: hardware, TxQLen: -1}}
		if err := netlink.LinkAdd(link); err != nil {
			return gateway, err
		}
	}
	err = os.WriteFile("/proc/sys/net/ipv6/conf/"+b.name()+"/disable_ipv6", []byte("1"), 0)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return gateway, err
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return gateway, err
	}
	return b.ensureAddress(link)
}

func (b Bridge) ensureAddress(link netlink.Link) (gateway netip.Prefix, _ error) {
	addresses, err := settled(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_V4) })
	if err != nil {
		return gateway, err
	}
	if len(addresses) > 0 {
		return netip.ParsePrefix(addresses[0].IPNet.String())
	}
	block, err := b.freeBlock()
	if err != nil {
		return gateway, err
	}
	// These leases are from before a reboot.
	if err := os.RemoveAll(b.Dir); err != nil {
		return gateway, err
	}
	gateway = netip.PrefixFrom(block.Addr().Next(), block.Bits())
	return gateway, netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: gateway.Addr().AsSlice(), Mask: net.CIDRMask(gateway.Bits(), 32)}})
}

func (b Bridge) freeBlock() (netip.Prefix, error) {
	pool, err := b.pool()
	if err != nil {
		return pool, err
	}
	routes, err := settled(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_V4) })
	if err != nil {
		return pool, err
	}
	bits := max(pool.Bits(), 22) // a bridge has at most 1,024 ports
	for first := pool.Addr(); pool.Contains(first); {
		block := netip.PrefixFrom(first, bits)
		taken := slices.ContainsFunc(routes, func(route netlink.Route) bool {
			// Wider routes than /8 are default routes, or a VPN's halves of one.
			to, err := netip.ParsePrefix(route.Dst.String())
			return err == nil && to.Bits() >= 8 && to.Overlaps(block)
		})
		if !taken {
			return block, nil
		}
		for block.Contains(first) {
			first = first.Next()
		}
	}
	return pool, fmt.Errorf("the host already has routes to all of %s: give the agent another bridge subnet", pool)
}

// Purge removes the bridge, its rules and its leases. The last node on a host also undoes what they share.
func (b Bridge) Purge(ctx context.Context) error {
	link, err := b.link()
	if err != nil {
		return err
	}
	if link != nil {
		unlock, err := lockHost()
		if err != nil {
			return err
		}
		defer unlock()
		if err := b.removeRules(ctx); err != nil {
			return err
		}
		if err := netlink.LinkDel(link); err != nil {
			return err
		}
	}
	return os.RemoveAll(b.Dir)
}
