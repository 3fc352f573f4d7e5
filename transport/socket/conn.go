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
	remote     offer
	paths      []*path
	meters     []meter // one for each of the endpoint's NICs

	life       context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	wake       chan struct{} // tells the repairer that the session has changed

	// mu guards the rest. The driver holds it for each call; background work
	// takes it a few times a second.
	mu      sync.Mutex
	session *session // nil while there is none
	stale   *session // dropped, but the driver may be asleep on its descriptors
	tx      sender
	rx      receiver
	peer    farewell
	polls   uint
	closing bool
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
			c.lose(err)
		}
	}
	c.tx.settle()
}

// Recv reads nothing: a Send usually follows, and the peer is waiting for that.
func (c *conn) Recv(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.rx.posted.Push(r)
	}
	if s := c.session; s != nil {
		s.buncher.stop()
	}
}

func (c *conn) Poll() (moved bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.session; s != nil {
		if moved, err = c.exchange(s); err != nil {
			c.lose(err)
		}
	}
	if c.tx.settle() || moved {
		return true, nil
	}
	if c.peer.closing && c.starved() {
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
		err = c.readNotes(s)
	}
	if err == nil {
		err = c.writeNotes(s)
	}
	// An acknowledgement may have made room for a send that was waiting.
	if err == nil && c.tx.waiting.Front() != nil {
		received = c.tx.settle() || received
		var more bool
		more, err = c.transmit(s)
		sent = sent || more
	}
	return sent || received, err
}

// starved reports whether the open requests need more than a closing peer will do.
func (c *conn) starved() bool {
	if c.rx.posted.Front() != nil {
		return c.rx.seq >= c.peer.last
	}
	return c.tx.open()
}

func (c *conn) driven() bool { return c.rx.posted.Front() != nil || c.tx.open() }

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
	watch = append(watch, transport.Watch{FD: s.notes.fd, Write: len(s.notes.out) > 0})
	for _, l := range s.lanes {
		l.in.burst.emptied = time.Time{} // no descriptor would show the end of a rest
		reads := c.rx.posted.Front() != nil && c.rx.expects(&l.in)
		writes := l.out.queue.len > 0
		if writes && !reads && readable(l.fd) {
			return watch[:start], false // data that nobody wants yet would end every sleep
		}
		if reads || writes {
			watch = append(watch, transport.Watch{FD: l.fd, Write: writes})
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

// lose handles an error on the current session.
func (c *conn) lose(err error) {
	switch {
	case errors.Is(err, errProtocol), errors.Is(err, errPeerClosed):
		c.fail(err)
	case c.peer.bye:
		c.fail(errPeerClosed)
	default:
		// After a farewell the lanes hold the peer's last messages, and nobody
		// is left to send them again.
		_ = c.readNotes(c.session)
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
	c.session, c.downSince = nil, time.Now()
	s.abort()
	c.tx.recall()
	c.rx.current = arrival{}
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
