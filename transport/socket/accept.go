package socket

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

// helloTimeout is how long a proved stream may take to say what it is for.
const helloTimeout = time.Minute

// find takes a linkID, followed for a lane by its number.
func (e *endpoint) find(claim []byte) *conn {
	const idSize = len(linkID{})
	if len(claim) != idSize && len(claim) != idSize+1 {
		return nil
	}
	e.mu.Lock()
	c := e.conns[linkID(claim)]
	e.mu.Unlock()
	if c == nil || len(claim) == idSize {
		return c
	}
	return c.laneConn(int(claim[idSize]))
}

// lookup does not find a connection that has failed, so that its peer stops trying.
func (e *endpoint) lookup(claim []byte) (secure.Key, bool) {
	c := e.find(claim)
	if c == nil {
		return secure.Key{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.key, c.err == nil
}

func (e *endpoint) dropped(from net.Addr, cause error) {
	e.log.Debug("socket: dropped a connection", "remote", from, "cause", cause)
}

// exhausted hears that a stream cannot be accepted for want of a descriptor.
func (e *endpoint) exhausted(cause error) {
	for _, c := range e.openConns(nil) {
		c.mu.Lock()
		if !c.dials && c.session == nil {
			c.starve(cause)
		}
		c.mu.Unlock()
	}
}

// admit takes a proved stream. One that closes without a word was a probe, which
// also says that the session is worth a look.
func (e *endpoint) admit(nc net.Conn, claim []byte) {
	c := e.find(claim)
	if c != nil && !c.dials {
		ctx, cancel := context.WithTimeout(c.life, helloTimeout)
		defer cancel()
		var h hello
		err := secure.WithContext(ctx, nc, func() error { return binary.Read(nc, order, &h) })
		if err == nil && c.gather(nc, h) {
			return
		}
	}
	_ = nc.Close()
	if c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.checkSession()
	}
}

// gather keeps a stream, if it is wanted, and starts the session that it completes.
func (c *conn) gather(nc net.Conn, h hello) (kept bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil || h.Generation < c.generation || h.Count < 2 || h.Count > maxStreams+1 ||
		int(h.Listener) >= len(c.e.nics) || int(h.Dialler) >= len(c.remote.NICs) {
		return false
	}
	if h.Generation > c.generation {
		closeStreams(c.gathered)
		c.generation = h.Generation
		c.gathered = make([]provedConn, h.Count)
	}
	if int(h.Index) >= len(c.gathered) || c.gathered[h.Index].Conn != nil {
		return false
	}
	c.gathered[h.Index] = provedConn{nc, route{int(h.Listener), int(h.Dialler)}}
	if slices.ContainsFunc(c.gathered, func(st provedConn) bool { return st.Conn == nil }) {
		return true
	}
	streams := c.gathered
	c.gathered = nil
	c.takeSession(streams, h)
	return true
}

func (c *conn) takeSession(streams []provedConn, h hello) {
	c.drop()
	w := welcome{Received: c.rx.seq, WithinHost: h.WithinHost && c.withinHost(streams)}
	if r := c.unreported; r != nil {
		w.Damaged = true
		w.Dialler, w.Listener = uint8(r.remote), uint8(r.local)
		c.unreported = nil
	}
	for _, st := range streams {
		c.markReached(addrOf(st.RemoteAddr()).Addr())
		_ = binary.Write(st, order, w) // it fits the kernel's buffer, and the session will meet any error again
	}
	s, err := c.newSession(streams, w.WithinHost)
	switch {
	case err == nil:
		if c.install(s, h.Received) == nil {
			c.flush()
		}
	case secure.OutOfDescriptors(err):
		c.starve(err)
	default:
		c.e.dropped(nil, err)
	}
}

// markReached records an address that the peer has dialled from. This end may never
// dial it until the peer has closed, and must then believe the answer.
func (c *conn) markReached(from netip.Addr) {
	for _, p := range c.paths {
		if slices.ContainsFunc(p.addrs, func(a addrPair) bool { return a.to.Addr().WithZone("") == from.WithZone("") }) {
			p.worked.Store(true)
		}
	}
}
