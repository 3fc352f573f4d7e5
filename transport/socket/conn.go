package socket

import (
	"context"
	"errors"
	"fmt"
	"slices"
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
	e        *endpoint
	id       linkID
	claim    []byte // names this connection to the peer's listener
	key      secure.Key
	name     string // the peer's
	dials    bool   // this end makes the sessions
	sameHost bool   // as the link claims
	isLane   bool
	local    offer
	remote   offer
	paths    []*path
	meters   []meter // one for each of the endpoint's NICs
	records  *recordPool

	life       context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
	wake       chan struct{} // tells repair that the session has changed
	starved    chan error    // tells Connect that descriptors have run out

	// mu guards the rest. The driver holds it for each call; background work
	// takes it a few times a second.
	mu      sync.Mutex
	session *session // nil while there is none
	ended   *session // hung up, but still read: its peer may have exited
	stale   *session // dropped, but the driver may be asleep on its descriptors
	tx      sender
	rx      receiver
	sharing sharing
	peer    peerClose
	flags   *closeFlags
	polls   uint
	closing bool  // Close has been called
	lost    error // why no session will follow; final once what has come is delivered
	err     error // final
	health
}

type meter struct {
	sent, received, reconnects, damaged atomic.Uint64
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
	c.completeSends()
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
	delivered := c.deliverHeld()
	if s := c.session; s != nil {
		moved, err = c.exchange(s)
		if err != nil {
			c.handleError(err)
		}
	} else if c.ended != nil {
		moved, err = c.receive(c.ended, true)
		c.failIfFinal(err)
	}
	if c.complete() || moved || delivered || c.sharing.madeProgress() {
		return true, nil
	}
	if cause := c.hopeless(); cause != nil && c.err == nil {
		// What the lanes had from the peer before that still counts.
		for _, l := range c.sharing.lanes {
			l.Step()
		}
		if c.complete() {
			return true, nil
		}
		c.fail(cause)
	}
	return false, c.err
}

// complete finishes the requests that can be. Only the driver calls it.
func (c *conn) complete() bool {
	sent := c.completeSends()
	return c.completeReceives() || sent
}

// hopeless returns why the open requests cannot all finish, or nil.
func (c *conn) hopeless() error {
	switch {
	case c.peer.closing && c.needsPeer():
		return errPeerClosed
	case c.lost != nil && c.hasRequests() && !c.mayStillReceive():
		return c.lost
	}
	return c.lanesFailure()
}

// mayStillReceive reports whether the session that has ended may yet fill a request.
func (c *conn) mayStillReceive() bool {
	return c.ended != nil && c.rx.posted.Front() != nil &&
		slices.ContainsFunc(c.ended.streams, func(st *dataStream) bool { return c.rx.expects(&st.in) })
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
		received = c.completeSends() || received
		var more bool
		more, err = c.transmit(s)
		sent = sent || more
	}
	return sent || received, err
}

// needsPeer reports whether the open requests need more than a closing peer will do.
func (c *conn) needsPeer() bool {
	if c.rx.unfinished.len > 0 {
		return true
	}
	if c.rx.posted.Front() != nil {
		return c.rx.seq >= c.peer.last
	}
	return c.tx.open()
}

func (c *conn) hasRequests() bool {
	return c.rx.posted.Front() != nil || c.rx.unfinished.len > 0 || c.tx.open()
}

func (c *conn) Arm(watch []transport.Watch) ([]transport.Watch, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeStale()
	c.polls = sweepEvery - 1 // the next poll must drain whatever is watched
	s := c.session
	if s == nil {
		return watch, false
	}
	start := len(watch)
	watch = c.sharing.arm(watch)
	watch = append(watch, transport.Watch{FD: s.control.fd, Write: len(s.control.out) > 0})
	for _, st := range s.streams {
		st.in.burst.emptied = time.Time{} // no descriptor would show the end of a pause
		reads := c.rx.posted.Front() != nil && !c.sharing.receives.full() && c.rx.expects(&st.in)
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
		t := transport.Traffic{
			Sent: m.sent.Load(), Received: m.received.Load(), Reconnects: m.reconnects.Load(), Damaged: m.damaged.Load(),
		}
		if t != (transport.Traffic{}) {
			t.Device = c.e.nics[i].Name
			all = append(all, t)
		}
	}
	return all
}

// handleError fails the connection if err is final, and otherwise replaces the session.
func (c *conn) handleError(err error) {
	if c.failIfFinal(err) {
		return
	}
	s := c.session
	_ = c.readControl(s) // what came before the error
	if hungUp(s.fds) {
		c.suspend()
	} else {
		c.drop()
	}
	if c.peer.closing && s.sawFIN {
		c.lost = errPeerClosed
		return
	}
	c.e.log.Debug("socket: reconnecting", "peer", c.name, "cause", err)
	c.startRepair()
}

func (c *conn) failIfFinal(err error) bool {
	final := errors.Is(err, errProtocol) || errors.Is(err, errPeerClosed)
	if final {
		c.fail(err)
	}
	return final
}

func (c *conn) fail(err error) {
	if c.err == nil {
		c.err = fmt.Errorf("socket to %s: %w", c.name, err)
	}
	c.drop()
	c.tx.written = 0
}

// suspend ends the session but for reading. A peer that has exited cannot send its
// last messages again, and may look just like one whose streams were reset.
func (c *conn) suspend() {
	s := c.session
	if s == nil {
		return
	}
	c.session, c.ended = nil, s
	c.downSince = time.Now()
	s.stopWriting()
	c.tx.rewind()
}

// drop ends the session. No buffer is touched until there is another.
func (c *conn) drop() {
	c.suspend()
	s := c.ended
	if s == nil {
		return
	}
	c.ended = nil
	s.abort()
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
