//go:build linux

package ib

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

// conn runs a flow.Session over whichever path works. The driver advances it;
// so does the endpoint when the driver does not. Its supervisor, a goroutine that
// sleeps while all is well, replaces the path.
type conn struct {
	endpoint *endpoint
	link     transport.Link
	end      int // 0 on the first end, otherwise 1
	log      *slog.Logger
	side     *side
	meter    meter
	chosen   []bool // of the endpoint's devices

	// The supervisor's own, and Close's once that has ended.
	layout       flow.Layout
	mem          []byte
	pins         map[*adapter]*pinned // of mem
	grade, ideal grade
	unresolved   int // rounds in a row in which an address did not resolve
	peerClosing  bool
	using        string

	wake       chan struct{} // tells the supervisor to look at what follows
	cancel     context.CancelFunc
	supervised chan struct{} // closed when it has ended
	closeOnce  sync.Once

	mu       sync.Mutex
	session  *flow.Session // nil once closed
	path     path          // nil during a repair, and after a failure
	fault    error         // why it needs a repair
	err      error         // why it has failed for good
	reported bool          // Poll has returned err
	polled   bool          // by the driver, since progress last ran
	changed  bool          // a port has, since the supervisor last looked
	closing  bool
	wakeup   wait.Event // wakes the driver
	signaled bool       // spares a system call on wakeup

	loopback  loopback
	stalledAt time.Time
}

var _ transport.Meter = (*conn)(nil)

func (e *endpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	e.closing.RLock()
	defer e.closing.RUnlock()
	if e.closed {
		return nil, net.ErrClosed
	}
	wakeup, err := wait.NewEvent()
	if err != nil {
		return nil, err
	}
	c := &conn{
		endpoint: e, link: link, log: e.log.With("peer", link.Peer), wakeup: wakeup,
		side: newSide(link.Side, 2*e.fallbackTime()), chosen: link.Chosen(e.devices),
		pins: map[*adapter]*pinned{}, wake: make(chan struct{}, 1), supervised: make(chan struct{}),
	}
	c.loopback.conn = c
	if !link.First {
		c.end = 1
	}
	e.mu.Lock()
	e.conns[c] = struct{}{}
	c.layout = e.layout(len(e.conns))
	e.mu.Unlock()
	if err := c.firstRound(ctx); err != nil {
		return nil, errors.Join(err, c.release())
	}
	ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	go c.supervise(ctx)
	return c, nil
}

func (c *conn) makeSession(layout flow.Layout) (err error) {
	if c.mem, err = mapMemory(layout.Size()); err != nil {
		return err
	}
	c.layout = layout
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session = flow.NewSession(layout, c.mem, c.endpoint.pool, &c.endpoint.regions)
	return nil
}

// keysFor registers the session's memory with a, the first time.
func (c *conn) keysFor(a *adapter) (flow.Keys, error) {
	if c.pins[a] == nil {
		p, err := c.endpoint.pin(a, c.mem, 1)
		if err != nil {
			return flow.Keys{}, err
		}
		c.pins[a] = p
	}
	return c.pins[a].keys(), nil
}

func (c *conn) Send(r *transport.Request) { c.submit((*flow.Session).Send, r) }
func (c *conn) Recv(r *transport.Request) { c.submit((*flow.Session).Recv, r) }

func (c *conn) submit(queue func(*flow.Session, *transport.Request), r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.reported {
		queue(c.session, r)
		c.advance(false)
		c.session.Reap()
	}
}

func (c *conn) Poll() (bool, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reported {
		return false, c.err
	}
	c.polled = true
	moved := c.advance(true)
	moved = c.session.Reap() || moved
	if c.err != nil && !moved && !c.session.OnlyUnread() && !c.session.Flushing() {
		c.reported = true
		return false, c.err
	}
	return moved, nil
}

func (c *conn) Arm(watch []transport.Watch) (_ []transport.Watch, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reported {
		return watch, false
	}
	if c.signaled {
		c.wakeup.Clear()
		c.signaled = false
	}
	watch = append(watch, transport.Watch{FD: int(c.wakeup)})
	ok = true
	if c.path != nil {
		watch, ok = c.path.arm(watch)
	}
	if ok && c.session.Flushing() {
		watch, ok = c.loopback.arm(watch)
	}
	return watch, ok && !c.session.Starved()
}

// progress polls in the driver's stead, if the driver has not since the last time.
func (c *conn) progress() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.polled && c.path != nil {
		c.advanceForDriver()
	}
	c.polled = false
	c.limitStall()
}

func (c *conn) portChanged() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changed = true
	if c.path != nil {
		if err := c.path.outage(); err != nil {
			c.pathFailed(err)
		}
	}
	c.wakeSupervisor()
}

// The methods from here on need c.mu.

func (c *conn) advance(poll bool) bool {
	moved, err := c.session.Advance(poll)
	if err != nil {
		c.pathFailed(err)
	}
	return moved
}

// advanceForDriver may use up what a sleeping driver is waiting for, so it wakes it.
// A poll may also undo the fallback's Arm, even if nothing moves.
func (c *conn) advanceForDriver() {
	_, fallback := c.path.(*fallbackPath)
	if c.advance(true) || fallback {
		c.wakeDriver()
	}
}

// pathFailed asks for a repair, unless another path would fail the same way.
func (c *conn) pathFailed(err error) {
	completion, failed := errors.AsType[*verbs.CompletionError](err)
	final := errors.Is(err, flow.ErrProtocol) || errors.Is(err, flow.ErrUnregistered) || errors.Is(err, errNoLoopback)
	if final || failed && !completion.Status.OfPath() {
		c.fail(err)
		return
	}
	c.dropPath()
	c.fault = err
	c.wakeSupervisor()
}

// fail ends the connection. The path goes first, and Poll waits for the loopback, so
// that no adapter holds a buffer when the driver hears of it.
func (c *conn) fail(err error) {
	c.dropPath()
	if c.err == nil {
		c.err = fmt.Errorf("verbs connection to %s: %w", c.link.Peer, err)
		c.attachLoopback() // what the ring holds may still be received
	}
	c.wakeDriver()
	c.wakeSupervisor()
}

// dropPath takes in what has arrived, which a peer that has gone cannot send again.
func (c *conn) dropPath() {
	c.dropLoopback()
	if c.path == nil {
		return
	}
	_ = c.path.Poll(c.session)
	_ = c.path.close(wait.Ended)
	c.forgetPath()
}

func (c *conn) forgetPath() {
	c.path = nil
	c.meter.follow(nil)
	c.session.Detach()
	c.wakeDriver()
}

func (c *conn) wakeDriver() {
	if !c.signaled {
		c.wakeup.Signal()
		c.signaled = true
	}
}

func (c *conn) wakeSupervisor() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}
