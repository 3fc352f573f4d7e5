package mesh

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
)

// Network is the part of a host's network that the control plane uses.
type Network interface {
	// Addrs returns the addresses to listen on, best first: at least one, and
	// at most MaxAddrs. Toward, if valid, is an address that must be reached.
	Addrs(loopback bool, toward netip.Addr) ([]netip.Addr, error)

	// Listen picks a port if addr has none.
	Listen(ctx context.Context, addr netip.AddrPort) (net.Listener, error)

	Dial(ctx context.Context, addr netip.AddrPort) (net.Conn, error)
}

// MaxAddrs is how many addresses a rank has in the table. A few are enough to
// outlive a rail, and every rank stores them all.
const MaxAddrs = 4

// TCP is the real network.
type TCP struct {
	Ifname string
	Ports  netif.PortRange
}

// RouteRemedy is for hosts that run, and do not reach each other.
const RouteRemedy = "check routes and firewalls: all hosts must reach each other's ports, " +
	"which WEFT_PORT_RANGE can bound, on the interfaces that WEFT_SOCKET_IFNAME selects"

// Addrs takes one address of each family from the best interface, and one from
// each of the next. The best is the one that reaches toward, which is known to work.
func (t TCP) Addrs(loopback bool, toward netip.Addr) ([]netip.Addr, error) {
	found, err := netif.Choose(netif.Options{Ifname: t.Ifname, Loopback: loopback, Toward: toward})
	if err != nil {
		return nil, err
	}
	routes := slices.IndexFunc(found, func(f netif.Interface) bool { return f.Routes && (f.Used || f.Standby) })
	if routes > 0 {
		found = slices.Concat(found[routes:routes+1], found[:routes], found[routes+1:])
	}
	var addrs []netip.Addr
	for _, f := range found {
		if !f.Used && (!f.Standby || routes >= 0 && !f.Routes) {
			continue
		}
		addrs = append(addrs, f.Addr(0))
		other := slices.IndexFunc(f.Addrs, func(p netip.Prefix) bool { return p.Addr().Is4() != addrs[0].Is4() })
		if len(addrs) == 1 && other >= 0 && !loopback {
			addrs = append(addrs, f.Addr(other))
		}
	}
	return addrs[:min(len(addrs), MaxAddrs)], nil
}

// Listen keeps to the port range unless addr names its port.
func (t TCP) Listen(ctx context.Context, addr netip.AddrPort) (_ net.Listener, err error) {
	var l listener
	if addr.Port() == 0 {
		l.TCPListener, err = netif.Listen(ctx, addr.Addr(), t.Ports)
	} else {
		l.TCPListener, err = netif.ListenAt(ctx, addr)
	}
	if err != nil {
		return nil, ExplainLimit(err)
	}
	return l, nil
}

// Dial connects from whichever address the routes pick.
func (TCP) Dial(ctx context.Context, addr netip.AddrPort) (net.Conn, error) {
	conn, err := secure.Connect(ctx, addr.String())
	return conn, ExplainLimit(err)
}

// listener stops listening on Close even if a forked child shares the socket.
type listener struct{ *net.TCPListener }

func (l listener) Close() error {
	if raw, err := l.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = syscall.Shutdown(int(fd), syscall.SHUT_RDWR) })
	}
	return l.TCPListener.Close()
}

// hangUp ends a connection, even one that a forked child shares.
func hangUp(conn net.Conn) {
	if c, ok := conn.(*secure.Conn); ok {
		if tcp, ok := c.NetConn().(*net.TCPConn); ok {
			_ = tcp.CloseWrite()
		}
	}
	_ = conn.Close()
}

// writeNow writes what a socket takes without waiting, and returns the rest.
func writeNow(conn net.Conn, b []byte) []byte {
	if c, ok := conn.(*secure.Conn); ok {
		return c.WriteNow(b)
	}
	return b
}

// AddrOf converts a TCP address.
func AddrOf(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

// AddrsOf returns where the listeners listen.
func AddrsOf(listeners []net.Listener) (addrs []netip.AddrPort) {
	for _, l := range listeners {
		addrs = append(addrs, AddrOf(l.Addr()))
	}
	return addrs
}

// ListenAll listens on each address that will have it. It fails only if the
// first will not.
func ListenAll(ctx context.Context, network Network, addrs []netip.Addr, port uint16) ([]net.Listener, error) {
	var all []net.Listener
	for i, addr := range addrs {
		l, err := network.Listen(ctx, netip.AddrPortFrom(addr, port))
		if err == nil {
			all = append(all, l)
		} else if i == 0 {
			return nil, err
		}
	}
	return all, nil
}

// Dialable prepares another rank's addresses for use from this host. A
// link-local one is tried on each interface where own has one too.
func Dialable(theirs, own []netip.AddrPort) []netip.AddrPort {
	var addrs []netip.AddrPort
	for _, a := range theirs {
		if !a.Addr().Is6() || !a.Addr().IsLinkLocalUnicast() {
			addrs = append(addrs, a)
			continue
		}
		for _, o := range own {
			if zone := o.Addr().Zone(); zone != "" {
				addrs = append(addrs, netip.AddrPortFrom(a.Addr().WithZone(zone), a.Port()))
			}
		}
	}
	return addrs
}
