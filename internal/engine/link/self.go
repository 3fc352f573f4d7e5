package link

import (
	"context"
	"sync"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/transport"
)

// selfBuffered is how many short messages a direction holds.
const selfBuffered = 64

// selfQueue holds one direction of a rank's messages to itself.
type selfQueue struct {
	sent, received int
	ring           [selfBuffered + 1]struct {
		tag        uint64
		data, copy []byte // data is copy, or the buffer of a send that is still open
	}
}

type selfPair struct {
	mu     sync.Mutex
	closed bool
	queues [2]selfQueue
}

// selfConn is one end, with one send and one receive open at a time.
type selfConn struct {
	*selfPair
	out, in    *selfQueue
	send, recv *transport.Request
	offset     int // into the message being received
}

func newSelfPair() (a, b *selfConn) {
	p := new(selfPair)
	return &selfConn{selfPair: p, out: &p.queues[0], in: &p.queues[1]}, &selfConn{selfPair: p, out: &p.queues[1], in: &p.queues[0]}
}

func (c *selfConn) Send(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	q := c.out
	m := &q.ring[q.sent%len(q.ring)]
	m.tag, m.data = r.Tag, r.Buf
	q.sent++
	if len(r.Buf) <= transport.EagerLimit && q.sent-q.received <= selfBuffered {
		m.copy = append(m.copy[:0], r.Buf...)
		m.data = m.copy
		r.Done = true
	} else {
		c.send = r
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
	case c.send != nil && c.out.received == c.out.sent:
		c.send.Done = true
		c.send = nil
		return true, nil
	case c.recv == nil || c.in.received == c.in.sent:
		return false, nil
	}
	m, r := &c.in.ring[c.in.received%len(c.in.ring)], c.recv
	if len(m.data) <= len(r.Buf) {
		c.offset += copy(r.Buf[c.offset:], m.data[c.offset:min(len(m.data), c.offset+piece)])
		if c.offset < len(m.data) {
			return true, nil
		}
	}
	r.Tag, r.N = m.tag, len(m.data)
	r.Done = true
	m.data = nil
	c.in.received++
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
