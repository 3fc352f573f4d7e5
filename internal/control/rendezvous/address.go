package rendezvous

import (
	"context"
	"encoding/hex"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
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

// storeKey is the same for every attempt. Launchers give no number that all
// ranks agree on, so a stale ticket is found out by trying it.
const storeKey = "weft-rendezvous"

// ticket says how to check in. Only one from a store has a secret.
type ticket struct {
	addrs  []netip.AddrPort
	secret []byte
}

func (t ticket) target(cfg Config) secure.Target {
	name := secure.Derive(secure.Key{}, "ticket "+string(t.secret))
	key := secure.Derive(secure.FromToken(cfg.Token), "join "+string(t.secret))
	return mesh.Target(cfg.Network, t.addrs, key, name[:8])
}

func (t ticket) encode() []byte {
	return hex.AppendEncode(nil, mesh.AppendAddrs(wire.Message{}.Bytes(t.secret), t.addrs))
}

func parseTicket(text []byte) (ticket, error) {
	b, err := hex.AppendDecode(nil, text)
	r := wire.Read(b)
	t := ticket{secret: r.Bytes(), addrs: mesh.ReadAddrs(r)}
	if err != nil || r.Err() != nil {
		return t, errors.New("the store's key " + storeKey + " does not hold an address")
	}
	return t, nil
}

func (p *address) resolvesTo(addr netip.Addr) bool { return slices.Contains(p.addrs, addr) }
