package socket

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

// sweepEvery is how many polls pass between looks at the streams on which
// nothing is expected.
const sweepEvery = 64

type conn struct {
	e          *endpoint
	id, peerID linkID
	key        secure.Key
	name       string // the peer's
	dials      bool   // this end makes the sessions
	local      offer
	remote     offer
	paths      []*path
	meters     []meter // one for each of the endpoint's NICs

	life       context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	wake       chan struct{} // tells repair that the session has changed

	// mu guards the rest. The driver holds it for each call; background work
	// takes it a few times a second.
	mu      sync.Mutex
	session *session // nil while there is none
	stale   *session // dropped, but the driver may be asleep on its descriptors
	tx      sender
	rx      receiver
	peer    peerClose
	flags   *closeFlags
	polls   uint
	closing bool  // Close has been called
	err     error // final
	health
}

type meter struct {
	sent, received, reconnects atomic.Uint64
}

func (c *conn) Send(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	c.tx.waiting.Push(r)
	if s := c.session; s != nil {
		if _, err := c.transmit(s); err != nil {
			c.handleError(err)
		}
	}
	c.tx.complete()
}

// Recv reads nothing: a Send usually follows, and the peer is waiting for that.
func (c *conn) Recv(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.rx.posted.Push(r)
	}
	if s := c.session; s != nil {
		s.coalescer.stop()
	}
}

func (c *conn) Poll() (moved bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.session; s != nil {
		moved, err = c.exchange(s)
		if err != nil {
			c.handleError(err)
		}
	}
	if c.tx.complete() || moved {
		return true, nil
	}
	if c.peer.closing && c.needsPeer() {
		c.fail(errPeerClosed)
	}
	return false, c.err
}

func (c *conn) exchange(s *session) (bool, error) {
	c.polls++
	sweep := c.polls%sweepEvery == 0
	sent, err := c.transmit(s)
	if err != nil {
		return sent, err
	}
	received, err := c.receive(s, sweep)
	if err == nil && (sweep || c.tx.awaitsAck()) {
		err = c.readControl(s)
	}
	if err == nil {
		err = c.writeControl(s)
	}
	// An acknowledgement may have made room for a send that was waiting.
	if err == nil && c.tx.waiting.Front() != nil {
		received = c.tx.complete() || received
		var more bool
		more, err = c.transmit(s)
		sent = sent || more
	}
	return sent || received, err
}

// needsPeer reports whether the open requests need more than a closing peer will do.
func (c *conn) needsPeer() bool {
	if c.rx.posted.Front() != nil {
		return c.rx.seq >= c.peer.last
	}
	return c.tx.open()
}

func (c *conn) hasRequests() bool { return c.rx.posted.Front() != nil || c.tx.open() }

func (c *conn) Arm(watch []transport.Watch) ([]transport.Watch, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeStale()
	c.polls = sweepEvery - 1 // the next poll must drain whatever is watched
	s := c.session
	if s == nil || c.peer.bye {
		return watch, false
	}
	start := len(watch)
	watch = append(watch, transport.Watch{FD: s.control.fd, Write: len(s.control.out) > 0})
	for _, st := range s.streams {
		st.in.burst.emptied = time.Time{} // no descriptor would show the end of a pause
		reads := c.rx.posted.Front() != nil && c.rx.expects(&st.in)
		writes := st.out.queue.len > 0
		if writes && !reads && readable(st.fd) {
			return watch[:start], false // data that nobody wants yet would end every sleep
		}
		if reads || writes {
			watch = append(watch, transport.Watch{FD: st.fd, Write: writes})
		}
	}
	s.watched = true
	return watch, true
}

// Traffic counts the bytes of messages, resent ones included.
func (c *conn) Traffic() []transport.Traffic {
	var all []transport.Traffic
	for i := range c.meters {
		m := &c.meters[i]
		t := transport.Traffic{Sent: m.sent.Load(), Received: m.received.Load(), Reconnects: m.reconnects.Load()}
		if t != (transport.Traffic{}) {
			t.Device = c.e.nics[i].Name
			all = append(all, t)
		}
	}
	return all
}

// handleError fails the connection if err is final, and otherwise replaces the session.
func (c *conn) handleError(err error) {
	switch {
	case errors.Is(err, errProtocol), errors.Is(err, errPeerClosed):
		c.fail(err)
	case c.peer.bye:
		c.fail(errPeerClosed)
	default:
		// After controlBye the streams hold the peer's last messages, and nobody
		// is left to send them again.
		_ = c.readControl(c.session)
		if !c.peer.bye {
			c.e.log.Debug("socket: reconnecting", "peer", c.name, "cause", err)
			c.drop()
			c.startRepair()
		}
	}
}

func (c *conn) fail(err error) {
	if c.err == nil {
		c.err = fmt.Errorf("socket to %s: %w", c.name, err)
	}
	c.drop()
}

// drop ends the session. No buffer is touched until there is another.
func (c *conn) drop() {
	s := c.session
	if s == nil {
		return
	}
	c.session = nil
	c.downSince = time.Now()
	s.abort()
	c.tx.rewind()
	c.rx.current = partialSegment{}
	if s.watched {
		// Closing a descriptor would not wake those who sleep on it.
		c.closeStale()
		c.stale = s
	} else {
		s.close()
	}
}

func (c *conn) closeStale() {
	if c.stale != nil {
		c.stale.close()
		c.stale = nil
	}
}
