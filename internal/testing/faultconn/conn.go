package faultconn

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/weftccl/weft/transport"
)

const (
	maxBuffered = 64        // messages in each direction
	maxPiece    = 256 << 10 // bytes that one call copies
)

var (
	errPeerClosed = errors.New("faultconn: the peer closed the connection")
	errClosed     = errors.New("faultconn: connection closed")
)

// message is a send that its receiver has not finished.
type message struct {
	tag    uint64
	data   []byte             // the sender's buffer, or copy
	sender *transport.Request // nil once data is a copy
	copy   []byte
	offset int
	next   *message
}

// Conn is one end of an in-process connection.
type Conn struct {
	random *rand.Rand // nil: prompt
	recvs  transport.Queue

	mu          *sync.Mutex // shared by both ends; guards the rest
	peer        *Conn
	first, last *message // sent by this end
	inFlight    int
	free        *message
	finished    []*transport.Request // sends to mark Done
	closed      bool
	err         error
	counts      Counts
}

// Counts is what one end has sent and received.
type Counts struct {
	MessagesSent, MessagesReceived uint64
	BytesSent, BytesReceived       uint64
}

func newPair() (a, b *Conn) {
	mu := new(sync.Mutex)
	a, b = &Conn{mu: mu}, &Conn{mu: mu}
	a.peer, b.peer = b, a
	return a, b
}

// Send implements transport.Conn.
func (c *Conn) Send(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	m := c.free
	if m == nil {
		m = new(message)
	}
	c.free = m.next
	*m = message{tag: r.Tag, data: r.Buf, sender: r, copy: m.copy}
	if len(r.Buf) <= transport.EagerLimit && c.buffers() {
		m.copy = append(m.copy[:0], r.Buf...)
		m.data, m.sender = m.copy, nil
		c.finished = append(c.finished, r)
	}
	if c.first == nil {
		c.first = m
	} else {
		c.last.next = m
	}
	c.last = m
	c.inFlight++
	c.counts.MessagesSent++
	c.counts.BytesSent += uint64(len(r.Buf))
	c.finishSends()
}

// buffers reports whether a short send is copied. One behind an open send is
// not, since Close would have to deliver it and abandon the other.
func (c *Conn) buffers() bool {
	return !c.peer.closed && (c.first == nil || c.random == nil && c.inFlight < maxBuffered && c.last.sender == nil)
}

// Recv implements transport.Conn.
func (c *Conn) Recv(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.recvs.Push(r)
		c.receive()
	}
}

// Poll implements transport.Conn.
func (c *Conn) Poll() (moved bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return false, c.err
	}
	moved = c.finishSends()
	moved = c.receive() || moved
	if moved || !c.peer.closed || len(c.finished) > 0 {
		return moved, nil
	}
	// What the peer sent can still be received, but a send can never finish.
	if c.peer.first == nil || c.recvs.Front() == nil && c.first != nil && c.last.sender != nil {
		c.err = errPeerClosed
	}
	return false, c.err
}

// stalls reports whether a seeded connection does nothing this time.
func (c *Conn) stalls() bool { return c.random != nil && c.random.IntN(3) == 0 }

func (c *Conn) finishSends() (moved bool) {
	c.finished = slices.DeleteFunc(c.finished, func(r *transport.Request) bool {
		if c.stalls() {
			return false
		}
		r.Done = true
		moved = true
		return true
	})
	return moved
}

func (c *Conn) receive() (moved bool) {
	from := c.peer
	budget := maxPiece
	if c.random != nil {
		budget = 1 + c.random.IntN(maxPiece)
	}
	for budget > 0 && c.recvs.Front() != nil && from.first != nil && !c.stalls() {
		r, m := c.recvs.Front(), from.first
		moved = true
		if len(m.data) <= len(r.Buf) {
			n := copy(r.Buf[m.offset:], m.data[m.offset:min(len(m.data), m.offset+budget)])
			m.offset += n
			budget -= n
			if m.offset < len(m.data) {
				break
			}
		}
		c.recvs.Pop()
		r.Tag, r.N = m.tag, len(m.data)
		r.Done = true
		c.counts.MessagesReceived++
		c.counts.BytesReceived += uint64(r.N)
		if m.sender != nil {
			from.finished = append(from.finished, m.sender)
		}
		from.inFlight--
		from.first = m.next
		m.next = from.free
		from.free = m
		m.data, m.sender = nil, nil
	}
	return moved
}

// Arm has no descriptor to offer, so the driver naps.
func (c *Conn) Arm(watch []transport.Watch) ([]transport.Watch, bool) { return watch, false }

// Close implements transport.Conn.
func (c *Conn) Close(context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.err = errClosed
	// Only the copies ahead of the first abandoned send can still be delivered.
	link := &c.first
	for *link != nil && (*link).sender == nil {
		link = &(*link).next
	}
	*link = nil
	return nil
}

// Break makes both ends fail with err, losing what is in flight.
// It may be called from any goroutine.
func (c *Conn) Break(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.err, c.peer.err = err, err
}

// Counts may be called from any goroutine.
func (c *Conn) Counts() Counts {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts
}

// Traffic implements transport.Meter.
func (c *Conn) Traffic() []transport.Traffic {
	counts := c.Counts()
	return []transport.Traffic{{Device: "memory", Sent: counts.BytesSent, Received: counts.BytesReceived}}
}
