// Package simnet is an in-memory network for testing the control plane. It has
// hosts with several rails, and can reset, cut, reject, freeze and kill. It runs under
// testing/synctest.
package simnet

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"syscall"
)

// Net joins hosts.
type Net struct {
	rails int

	mu        sync.Mutex
	listeners map[netip.AddrPort]*listener
	conns     map[*conn]bool
	fate      func(from, to netip.Addr) Fate
	cutChange *sync.Cond
}

// New returns a network in which each host has one address on each rail.
func New(rails int) *Net {
	n := &Net{rails: rails, listeners: map[netip.AddrPort]*listener{}, conns: map[*conn]bool{}}
	n.cutChange = sync.NewCond(&n.mu)
	return n
}

// Addr returns a host's address on a rail.
func Addr(host, rail int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(rail), byte(host >> 8), byte(host)})
}

// Place undoes Addr.
func Place(addr netip.Addr) (host, rail int) {
	b := addr.As4()
	return int(b[2])<<8 | int(b[3]), int(b[1])
}

// Fate is what becomes of the packets from one address to another.
type Fate int

// Whatever their fate, what was written arrives later, unless its connection is reset.
const (
	Pass Fate = iota
	Drop
	RejectTCP  // a dial is refused, and a write resets the writer's end alone
	RejectICMP // a dial is refused, and connections stall
	Prohibit   // a dial finds no route, and connections stall
	Fates
)

// Filter decides the fate of all traffic, until the next call. Nil mends everything.
func (n *Net) Filter(fate func(from, to netip.Addr) Fate) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.fate = fate
	n.cutChange.Broadcast()
	for c := range n.conns {
		c.changed.Broadcast()
	}
}

// Cut is a Filter that drops the traffic between addresses for which cut is true,
// in either order.
func (n *Net) Cut(cut func(a, b netip.Addr) bool) {
	n.Filter(func(from, to netip.Addr) Fate {
		if cut != nil && (cut(from, to) || cut(to, from)) {
			return Drop
		}
		return Pass
	})
}

func (n *Net) fateOf(from, to netip.Addr) Fate {
	if n.fate == nil {
		return Pass
	}
	return n.fate(from, to)
}

// Reset breaks the connections that pick chooses by their hosts, losing what is in
// flight, and returns how many.
func (n *Net) Reset(pick func(a, b int) bool) (count int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for c := range n.conns {
		if c.dialled && pick(c.host.index, c.peer.host.index) {
			c.fail(syscall.ECONNRESET)
			c.peer.fail(syscall.ECONNRESET)
			count++
		}
	}
	return count
}

// Open returns how many listeners and connection ends are open.
func (n *Net) Open() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.listeners) + len(n.conns)
}

// Counts is a host's traffic so far, in both directions.
type Counts struct {
	Conns, Writes, Bytes int
	Open                 int // connections open now
}

// Host is one machine with one process. It is a mesh.Network.
type Host struct {
	net    *Net
	index  int
	port   uint16
	dead   bool
	counts Counts
}

// Host makes the host with the given number.
func (n *Net) Host(index int) *Host { return &Host{net: n, index: index, port: 32768} }

// Counts returns the host's traffic.
func (h *Host) Counts() Counts {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.counts
}

// Kill closes the host's sockets, as the death of its process would, and lets it
// open no more.
func (h *Host) Kill() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.dead = true
	for _, l := range h.net.listeners {
		if l.host == h {
			l.close()
		}
	}
	for c := range h.net.conns {
		if c.host == h {
			c.close()
		}
	}
}

// Addrs returns the host's address on each rail.
func (h *Host) Addrs(bool, netip.Addr) ([]netip.Addr, error) {
	addrs := make([]netip.Addr, h.net.rails)
	for rail := range addrs {
		addrs[rail] = Addr(h.index, rail)
	}
	return addrs, nil
}

func (h *Host) nextPort(addr netip.Addr) netip.AddrPort {
	h.port++
	return netip.AddrPortFrom(addr, h.port)
}

// Listen listens on one of the host's addresses.
func (h *Host) Listen(_ context.Context, addr netip.AddrPort) (net.Listener, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	if index, _ := Place(addr.Addr()); index != h.index || h.dead {
		return nil, syscall.EADDRNOTAVAIL
	}
	if addr.Port() == 0 {
		addr = h.nextPort(addr.Addr())
	}
	if h.net.listeners[addr] != nil {
		return nil, syscall.EADDRINUSE
	}
	l := &listener{host: h, addr: addr, changed: sync.NewCond(&h.net.mu)}
	h.net.listeners[addr] = l
	return l, nil
}

// Dial connects from the host's address on the same rail.
func (h *Host) Dial(ctx context.Context, addr netip.AddrPort) (net.Conn, error) {
	_, rail := Place(addr.Addr())
	from := Addr(h.index, rail)
	n := h.net
	n.mu.Lock()
	defer n.mu.Unlock()
	defer context.AfterFunc(ctx, wake(n.cutChange))()
	for n.fateOf(from, addr.Addr()) == Drop || n.fateOf(from, addr.Addr()) == Pass && n.fateOf(addr.Addr(), from) != Pass {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		n.cutChange.Wait()
	}
	l := n.listeners[addr]
	switch {
	case h.dead:
		return nil, syscall.ENETDOWN
	case n.fateOf(from, addr.Addr()) == Prohibit:
		return nil, syscall.EHOSTUNREACH
	case l == nil || n.fateOf(from, addr.Addr()) != Pass:
		return nil, syscall.ECONNREFUSED
	}
	near, far := newConn(h, h.nextPort(from)), newConn(l.host, addr)
	near.peer, far.peer = far, near
	near.dialled = true
	l.backlog = append(l.backlog, far)
	l.changed.Broadcast()
	return near, nil
}

// wake returns a function for a timer or a context to call.
func wake(c *sync.Cond) func() {
	return func() {
		c.L.Lock()
		defer c.L.Unlock()
		c.Broadcast()
	}
}

type listener struct {
	host    *Host
	addr    netip.AddrPort
	backlog []*conn
	closed  bool
	changed *sync.Cond
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.addr) }

func (l *listener) Accept() (net.Conn, error) {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	for len(l.backlog) == 0 {
		if l.closed {
			return nil, net.ErrClosed
		}
		l.changed.Wait()
	}
	c := l.backlog[0]
	l.backlog = l.backlog[1:]
	return c, nil
}

func (l *listener) Close() error {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	l.close()
	return nil
}

func (l *listener) close() {
	if l.closed {
		return
	}
	for _, c := range l.backlog {
		c.close()
	}
	l.closed = true
	l.backlog = nil
	delete(l.host.net.listeners, l.addr)
	l.changed.Broadcast()
}
