package rendezvous

import (
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// address is the rendezvous address.
type address struct {
	host  string
	port  uint16       // 0 if there is none, or it is no port number
	addrs []netip.Addr // what host resolved to, last time
}

// parseAddress takes a host with or without a port.
func parseAddress(text string) *address {
	host, portText, err := net.SplitHostPort(text)
	if err != nil {
		return &address{host: text}
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return &address{host: host}
	}
	return &address{host: host, port: uint16(port)}
}

func (p *address) incomplete() bool { return p.host == "" || p.port == 0 }

// loopback needs a loopback address as written. A host's own name often
// resolves to one there, and to a real address everywhere else.
func (p *address) loopback() bool {
	ip, _ := netip.ParseAddr(p.host)
	return ip.Unmap().IsLoopback() || ip.IsUnspecified() || p.isLocalhost()
}

func (p *address) isLocalhost() bool {
	return strings.EqualFold(strings.TrimSuffix(p.host, "."), "localhost")
}

func (p *address) resolve(ctx context.Context) error {
	ip, err := netip.ParseAddr(p.host)
	switch {
	case p.host == "": // a store needs no address
		return nil
	case p.isLocalhost() || ip.IsUnspecified():
		p.addrs = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
		return nil
	case err == nil:
		p.addrs = []netip.Addr{ip.Unmap()}
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	p.addrs, err = net.DefaultResolver.LookupNetIP(ctx, "ip", p.host)
	for i, a := range p.addrs {
		p.addrs[i] = a.Unmap()
	}
	slices.SortStableFunc(p.addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	p.addrs = slices.Compact(p.addrs)
	return err
}

func (p *address) toward() netip.Addr {
	for _, a := range p.addrs {
		if p.loopback() || !a.IsLoopback() {
			return a
		}
	}
	return netip.Addr{}
}

func (p *address) isThisHost() bool {
	name, err := os.Hostname()
	return err == nil && strings.EqualFold(name, p.host)
}

func (p *address) at(addrs []netip.Addr) []netip.AddrPort {
	all := make([]netip.AddrPort, len(addrs))
	for i, a := range addrs {
		all[i] = netip.AddrPortFrom(a, p.port)
	}
	return all
}

func (p *address) resolvesTo(addr netip.Addr) bool { return slices.Contains(p.addrs, addr) }
