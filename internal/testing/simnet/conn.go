package simnet

import (
	"bytes"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
)

// conn is one end of a connection, guarded by the network's lock. Writes never block.
type conn struct {
	host     *Host
	addr     netip.AddrPort
	peer     *conn
	dialled  bool
	inbox    bytes.Buffer
	err      error
	last     error // what the peer reads after its inbox: io.EOF or a reset
	closed   bool
	deadline time.Time
	alarm    *time.Timer // for the deadline
	changed  *sync.Cond
}

func newConn(h *Host, addr netip.AddrPort) *conn {
	c := &conn{host: h, addr: addr, changed: sync.NewCond(&h.net.mu)}
	c.alarm = time.AfterFunc(math.MaxInt64, wake(c.changed))
	h.net.conns[c] = true
	h.counts.Conns++
	h.counts.Open++
	return c
}

func (c *conn) fail(err error) {
	c.err = err
	c.inbox = bytes.Buffer{}
	c.changed.Broadcast()
}

func (c *conn) fate() Fate { return c.host.net.fateOf(c.addr.Addr(), c.peer.addr.Addr()) }

func (c *conn) close() {
	if !c.closed {
		c.closed = true
		c.alarm.Stop()
		switch {
		case c.err != nil || c.fate() == RejectTCP: // the peer finds out only by writing
		case c.inbox.Len() > 0:
			c.last = syscall.ECONNRESET
		default:
			c.last = io.EOF
		}
		c.fail(net.ErrClosed)
		c.host.counts.Open--
		delete(c.host.net.conns, c)
		c.peer.changed.Broadcast()
	}
}

func (c *conn) Read(p []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	for ; ; c.changed.Wait() {
		switch {
		case c.err != nil:
			return 0, c.err
		case !c.deadline.IsZero() && time.Until(c.deadline) <= 0:
			return 0, os.ErrDeadlineExceeded
		case c.peer.fate() != Pass:
		case c.inbox.Len() > 0:
			count, _ := c.inbox.Read(p)
			if c.inbox.Len() == 0 {
				c.inbox = bytes.Buffer{}
			}
			return count, nil
		case c.peer.last != nil:
			return 0, c.peer.last
		}
	}
}

func (c *conn) Write(p []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.err == nil && c.fate() == RejectTCP {
		c.fail(syscall.ECONNRESET)
	}
	if c.err != nil {
		return 0, c.err
	}
	for _, h := range []*Host{c.host, c.peer.host} {
		h.counts.Writes++
		h.counts.Bytes += len(p)
	}
	if c.peer.err == nil {
		c.peer.inbox.Write(p)
		c.peer.changed.Broadcast()
	} else if c.peer.last == nil {
		c.peer.last = syscall.ECONNRESET
		c.changed.Broadcast()
	}
	return len(p), nil
}

func (c *conn) Close() error {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	c.close()
	return nil
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	c.deadline = t
	if !t.IsZero() {
		c.alarm.Reset(time.Until(t))
	}
	return nil
}

func (c *conn) SetDeadline(t time.Time) error    { return c.SetReadDeadline(t) }
func (c *conn) SetWriteDeadline(time.Time) error { return nil }
func (c *conn) LocalAddr() net.Addr              { return net.TCPAddrFromAddrPort(c.addr) }
func (c *conn) RemoteAddr() net.Addr             { return net.TCPAddrFromAddrPort(c.peer.addr) }
