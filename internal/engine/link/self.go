package link

import (
	"context"
	"sync"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/transport"
)

// selfBuffered is how many short messages a rank can send itself before it receives.
const selfBuffered = 64

// selfQueue holds a rank's messages to itself.
type selfQueue struct {
	mu             sync.Mutex
	sent, received int
	closed         bool
	ring           [selfBuffered + 1]struct {
		tag        uint64
		data, copy []byte // data is copy, or the buffer of a send that is still open
	}
}

// selfConn is the sending or the receiving end, with one request open at a time.
type selfConn struct {
	*selfQueue
	send, recv *transport.Request
	offset     int // into the message being received
}

func (c *selfConn) Send(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := &c.ring[c.sent%len(c.ring)]
	m.tag, m.data = r.Tag, r.Buf
	c.sent++
	c.send = r
	if len(r.Buf) <= transport.EagerLimit && c.sent-c.received <= selfBuffered {
		m.copy = append(m.copy[:0], r.Buf...)
		m.data = m.copy
		r.Done = true
	}
}

func (c *selfConn) Recv(r *transport.Request) { c.recv = r }

func (c *selfConn) Poll() (moved bool, err error) {
	const piece = 256 << 10 // bounds the time for which the lock is held
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return false, errs.ErrClosed
	case c.send != nil:
		c.send.Done = c.send.Done || c.received == c.sent
		return c.send.Done, nil
	case c.recv == nil || c.received == c.sent:
		return false, nil
	}
	m, r := &c.ring[c.received%len(c.ring)], c.recv
	if len(m.data) <= len(r.Buf) {
		c.offset += copy(r.Buf[c.offset:], m.data[c.offset:min(len(m.data), c.offset+piece)])
		if c.offset < len(m.data) {
			return true, nil
		}
	}
	r.Tag, r.N = m.tag, len(m.data)
	r.Done = true
	m.data = nil
	c.received++
	c.recv = nil
	c.offset = 0
	return true, nil
}

func (c *selfConn) Arm(watch []transport.Watch) ([]transport.Watch, bool) { return watch, false }

func (c *selfConn) Close(context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	return nil
}
