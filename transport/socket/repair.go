package socket

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

// unreachableWarning is how long a peer is out of reach before that is logged.
const unreachableWarning = 3 * time.Second

// health is what a connection knows about its sessions, past and future.
type health struct {
	generation uint64
	gathered   []provedConn // the listener's next session
	routes     []route      // the latest session's
	missing    []route      // lost, and not yet back
	damage     *damageLog
	unreported *rail // it damaged a record, and the dialler has not been told

	repairing    bool
	downSince    time.Time
	refusedSince time.Time // since when nothing has listened at the peer's addresses
	warned       bool

	probing   bool
	probes    int
	nextProbe time.Time

	lastCount uint64 // segments moved, at the watcher's last check
	idleTicks int
}

// install makes s the session, resuming after the segments that the peer has.
func (c *conn) install(s *session, received uint64) error {
	if c.err == nil {
		if err := c.acknowledge(received); err != nil {
			c.fail(err)
		}
	}
	if c.err != nil {
		s.close()
		return c.err
	}
	s.control.closingDue = c.closing
	s.control.ackDue = c.announcesLanes()
	c.session = s
	c.tx.written = 0
	c.lost = nil
	c.refusedSince = time.Time{}
	c.warned = false
	if c.routes != nil {
		s.rails[0].meter.reconnects.Add(1)
		c.startRepair() // to resend
	}
	c.reportRails(s)
	return nil
}

func (c *conn) reportRails(s *session) {
	var routes []route
	var names []string
	for _, r := range s.rails {
		routes = append(routes, r.route)
		names = append(names, c.routeName(r.route))
		if i := slices.Index(c.missing, r.route); i >= 0 {
			c.missing = slices.Delete(c.missing, i, i+1)
			c.e.log.Info("socket: a rail is back", "peer", c.name, "rail", c.routeName(r.route))
		}
	}
	if c.isLane { // its connection has the same to report
		c.routes = routes
		return
	}
	for _, r := range c.routes {
		// A stand-by that hands back to a nearer rail is not lost.
		if !slices.Contains(routes, r) && c.tier(r) <= c.tier(routes[0]) {
			c.missing = append(c.missing, r)
			c.e.log.Warn("socket: a rail is down; its traffic has moved",
				"peer", c.name, "rail", c.routeName(r), "using", names)
		}
	}
	if c.routes == nil {
		c.e.log.Debug("socket: connected", "peer", c.name, "rails", names, "streams", len(s.streams),
			"protection", s.control.sealer.protection)
	}
	c.routes = routes
}

func (c *conn) tier(r route) int { return tierOf(&c.local.NICs[r.local], &c.remote.NICs[r.remote]) }

// flush writes what is owed to the peer, for a driver that may never call again.
func (c *conn) flush() {
	s := c.session
	if s == nil {
		return
	}
	err := c.writeControl(s)
	if err == nil {
		_, err = c.write(s)
	}
	if err != nil {
		c.handleError(err)
	}
}

func (c *conn) startRepair() {
	if c.err != nil {
		return
	}
	if !c.repairing {
		c.repairing = true
		c.background.Go(c.repair)
		return
	}
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// repair runs until there is a session and the sends that are Done have been
// written to it again.
func (c *conn) repair() {
	var attempts, resends int // in a row
	for {
		c.mu.Lock()
		c.flush()
		s := c.session
		if c.err != nil || c.lost != nil || s != nil && !c.resending(s) {
			c.repairing = false
			c.mu.Unlock()
			return
		}
		c.mu.Unlock()

		var pause time.Duration
		if s != nil {
			pause = min(redial.Pause(resends), tick)
			resends++
			attempts = 0
		} else if err := c.reconnect(attempts); err != nil {
			c.classifyFailure(err)
			pause = redial.Pause(attempts)
			attempts++
			resends = 0
		}
		select {
		case <-c.life.Done():
			return
		case <-c.wake:
		case <-time.After(pause):
		}
	}
}

func (c *conn) resending(s *session) bool {
	t := &c.tx
	if c.peer.closing {
		return false
	}
	return t.striped < t.completed || slices.ContainsFunc(s.streams, func(st *dataStream) bool {
		return st.out.queue.len > 0 && st.out.queue.at(0).seq < t.completed
	})
}

var errAwaitingDial = errors.New("the peer has not dialled again")

// reconnect is one attempt. The end that does not dial only looks, now and
// then, whether the peer is still there.
func (c *conn) reconnect(attempt int) error {
	const quietAttempts = 5
	limits := timeouts{connect: time.Second, handshake: 2 * time.Second << min(attempt/2, 4)}
	if c.dials {
		return c.establish(c.life, limits)
	}
	if attempt >= quietAttempts {
		if err := c.probe(c.paths, limits); err != nil {
			return err
		}
	}
	return errAwaitingDial
}

// probe fails if none of the paths reaches the peer.
func (c *conn) probe(paths []*path, limits timeouts) error {
	rails, failed := c.dialAll(c.life, paths, limits)
	if len(rails) == 0 {
		return failed
	}
	for _, r := range rails {
		_ = r.Close()
	}
	return nil
}

// classifyFailure gives the connection up if an attempt's error is final. Without a
// PeerTimeout, silence and refusals are not: the control plane says who is dead.
func (c *conn) classifyFailure(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != nil {
		return
	}
	failed, ok := errors.AsType[dialError](err)
	refused := ok && !failed.answered() && errors.Is(err, syscall.ECONNREFUSED)
	if !refused {
		c.refusedSince = time.Time{}
	} else if c.refusedSince.IsZero() {
		c.refusedSince = time.Now()
	}
	down := time.Since(c.downSince)
	limit := c.e.opts.PeerTimeout
	switch {
	case errors.Is(err, errProtocol):
		c.fail(err)
	case secure.OutOfDescriptors(err) && c.dials:
		c.starve(err)
	case failed.closedByPeer(), refused && c.peer.closing:
		c.lost = errPeerClosed
	case limit > 0 && refused && time.Since(c.refusedSince) > time.Second:
		c.lost = fmt.Errorf("its process seems to have ended: %w", err)
	case limit > 0 && down > limit:
		c.lost = fmt.Errorf("out of reach for %v: %w", limit, withRemedy(err))
	case !refused:
		c.warnUnreachable(err)
	}
}

func (c *conn) warnUnreachable(cause error) {
	if time.Since(c.downSince) > unreachableWarning && !c.warned && !c.isLane {
		c.warned = true
		c.e.log.Warn("socket: cannot reach a peer; still trying", "peer", c.name, "cause", withRemedy(cause))
	}
}

// starve gives the connection up for want of descriptors, unless it has some to free.
func (c *conn) starve(cause error) {
	if c.ended != nil {
		c.failIfFinal(c.hold(c.ended))
		c.drop()
		return
	}
	c.lost = withRemedy(cause)
	select {
	case c.starved <- c.lost:
	default:
	}
}
