package socket

import (
	"errors"
	"slices"
	"time"
)

const (
	tick = 100 * time.Millisecond

	// A connection that has moved nothing for idleAfter ticks is checked on one
	// tick in idleStride.
	idleAfter  = 20
	idleStride = 4

	// A rail that has never worked is tried less and less often.
	probeInterval = time.Second
	maxProbeShift = 5
)

var (
	probeTimeouts = timeouts{connect: time.Second, handshake: 5 * time.Second}

	errHungUp = errors.New("a stream was reset or timed out")
	errSilent = errors.New("a stream's packets get no answer")
)

// watch looks after the connections whose drivers are away or asleep. It runs
// on a timer, so that no packet wakes it, and allocates nothing while all is well.
func (e *endpoint) watch() {
	ticks := time.Tick(tick)
	var conns []*conn
	for {
		select {
		case <-e.life.Done():
			return
		case <-ticks:
		}
		conns = e.openConns(conns[:0])
		for _, c := range conns {
			c.check()
		}
		clear(conns)
	}
}

func (c *conn) check() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if count := c.tx.next() + c.rx.seq; count != c.lastCount {
		c.lastCount = count
		c.idleTicks = 0
	}
	c.idleTicks++
	if c.idleTicks > idleAfter && c.idleTicks%idleStride != 0 {
		return
	}
	c.checkSession()
	switch s := c.session; {
	case s == nil || !c.dials || c.peer.closing:
	case c.usesLeftRail() && !c.closing:
		c.handleError(errRailLeft)
	default:
		c.probeUnusedPaths(s)
	}
}

// checkSession notices a failed session, and does the writing that a driver left undone.
func (c *conn) checkSession() {
	s := c.session
	if s == nil {
		if c.ended != nil {
			c.ended.closedByPeer() // before a keep-alive draws a reset
			c.failIfFinal(c.hold(c.ended))
		}
		return
	}
	var err error
	switch {
	case hungUp(s.fds):
		err = errHungUp
	case c.idleTicks > 1 && slices.ContainsFunc(s.fds, silent):
		err = errSilent
	case !c.hasRequests():
		// Otherwise the control frames are left to wake the driver.
		err = c.readControl(s)
		if err == nil && c.peer.closing {
			err = c.hold(s)
		}
	}
	if err != nil {
		c.handleError(err)
	} else if c.owesControl(&s.control) || !c.hasRequests() {
		c.flush()
	}
}

// probeUnusedPaths starts a new session when a path that it would use answers again.
func (c *conn) probeUnusedPaths(s *session) {
	if c.probing || len(c.paths) == len(s.rails) || time.Now().Before(c.nextProbe) {
		return
	}
	wanted := slices.DeleteFunc(slices.Clone(c.paths), func(p *path) bool {
		overdue := p.worked.Load() || c.probes&(c.probes-1) == 0 || c.probes%(1<<maxProbeShift) == 0
		worse := c.hasLeft(p.route) || p.tier > c.tier(c.routes[0]) && !c.hasLeft(c.routes[0])
		return worse || slices.Contains(c.routes, p.route) || !overdue
	})
	c.probes++
	c.nextProbe = time.Now().Add(probeInterval)
	if len(wanted) == 0 {
		return
	}
	c.probing = true
	c.background.Go(func() {
		err := c.probe(wanted, probeTimeouts)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.probing = false
		if err == nil && c.session == s && !c.closing && !c.peer.closing {
			c.handleError(errors.New("another rail is up"))
		}
	})
}
