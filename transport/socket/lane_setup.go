package socket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/wait"
)

// A connection's lanes are made at its first long message, since most connections of a
// large job never carry one. The end that dials makes them all, and then says so with
// controlLanes. Until then, or if it cannot, long messages go as short ones do.

// wantLanes is called for each message that is long enough to share.
func (c *conn) wantLanes() {
	sh := &c.sharing
	if c.dials && !sh.asked {
		sh.asked = true
		c.background.Go(c.dialLanes)
	}
}

func (c *conn) dialLanes() {
	c.mu.Lock()
	err := c.makeLanes()
	lanes := c.sharing.lanes
	c.mu.Unlock()
	if err == nil {
		errs := make([]error, len(lanes))
		var all sync.WaitGroup
		for i, l := range lanes {
			all.Go(func() { errs[i] = l.conn.firstSession(l.conn.life) })
		}
		all.Wait()
		if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
			err = errs[i]
		}
	}
	c.mu.Lock()
	switch {
	case c.sharing.stopped:
	case err == nil:
		c.useLanes()
		if s := c.session; s != nil {
			s.control.ackDue = true
		}
	case !c.peer.closing:
		c.e.log.Warn("socket: carrying on without workers, which is slower", "peer", c.name, "cause", withRemedy(err))
	}
	c.mu.Unlock()
	if err != nil {
		c.closeLanes(wait.Ended)
	}
}

// makeLanes gives the connection its lanes, as yet without sessions, unless it has them.
func (c *conn) makeLanes() error {
	sh := &c.sharing
	if sh.stopped {
		return errLaneStopped
	}
	if sh.wakeup == nil {
		event, err := wait.NewEvent()
		if err != nil {
			return err
		}
		sh.wakeup = &event
	}
	for i := len(sh.lanes); i < sh.width; i++ {
		l := &lane{sharing: sh, shared: &c.e.perWorker[i], inbox: make(chan *chunk, 2*maxShared)}
		var err error
		if l.worker, err = c.e.workers.Worker(i); err != nil {
			return err
		}
		l.conn = c.newLaneConn(i, &l.shared.records)
		l.worker.Attach(l)
		sh.lanes = append(sh.lanes, l)
	}
	return nil
}

// newLaneConn shares with c all that is about the peer, and nothing that is about a session.
func (c *conn) newLaneConn(index int, records *recordPool) *conn {
	id := secure.Derive(c.key, fmt.Sprintf("lane %d of %x", index, c.id))
	return c.e.add(&conn{
		id: linkID(id[:]), claim: append(slices.Clone(c.claim), byte(index)), key: secure.Derive(c.key, fmt.Sprint("lane ", index)),
		name: c.name, dials: c.dials, sameHost: c.sameHost, isLane: true,
		local: c.local, remote: c.remote, paths: c.paths, meters: c.meters, flags: c.flags, records: records,
		health: health{damage: c.damage},
	})
}

// laneConn finds the lane that a stream from the peer is for.
func (c *conn) laneConn(index int) *conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.dials && index < c.sharing.width {
		if err := c.makeLanes(); err != nil {
			c.e.dropped(nil, err)
			return nil
		}
	}
	if index >= len(c.sharing.lanes) {
		return nil
	}
	return c.sharing.lanes[index].conn
}

// useLanes is called once the end that dials has them all.
func (c *conn) useLanes() {
	sh := &c.sharing
	if sh.ready() == nil {
		sh.inUse.Store(new(sh.lanes))
		c.e.log.Debug("socket: workers share the long messages", "peer", c.name, "workers", len(sh.lanes))
	}
}

func (c *conn) announcesLanes() bool { return c.dials && c.sharing.ready() != nil }

// closeLanes lets go of the shared messages. A shared send is Done only once it is
// acknowledged, so all that ctx may be spent on is delivering acknowledgements.
func (c *conn) closeLanes(ctx context.Context) {
	c.mu.Lock()
	sh := &c.sharing
	lanes := sh.lanes
	orderly := c.err == nil && sh.carried
	sh.stopped = true
	c.mu.Unlock()
	var all sync.WaitGroup
	for _, l := range lanes {
		l.stop()
		all.Go(func() {
			if orderly {
				_ = l.conn.Close(ctx) // it reports only on sends
			}
			l.conn.release()
		})
	}
	all.Wait()
}

// lanesFailure returns why the oldest shared receive or send will never finish, if it will not.
func (c *conn) lanesFailure() error {
	if m := c.sharing.receives.oldest(); m != nil && m.failure.Load() != nil {
		return *m.failure.Load()
	}
	// A peer closes its lanes first, and may have sent more by the connection itself.
	if m := c.sharing.sends.oldest(); m != nil && m.failure.Load() != nil && !errors.Is(*m.failure.Load(), errPeerClosed) {
		return *m.failure.Load()
	}
	return nil
}
