package engine

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// A wait spins, then yields its core between looks, then parks.
const (
	flagSpins = 1000 // looks at a flag: tens of microseconds, as far apart as Python ranks arrive
	mateSpins = 200  // likewise, while other ranks want this core
	pollSpins = 128  // polls that moved nothing

	// A yield costs little when nobody wants the core, and waking a parked rank
	// costs tens of microseconds, so yielding goes on for a while.
	yieldFor     = time.Millisecond
	yieldsAtOnce = 16 // between readings of the clock
	leastYields  = 64 // however long they take, when ranks outnumber cores

	// A parked rank wakes now and then to look at its context and its communicator,
	// which allocates nothing, and more often for a connection that has no
	// descriptor. Between these bounds it sleeps for a share of the time waited.
	shortestNap   = 50 * time.Microsecond
	shortestSleep = 20 * time.Millisecond
	longestSleep  = 100 * time.Millisecond
	sleepShare    = 16

	stallEvery = 250 * time.Millisecond
)

// transfer is a request and the link that it was posted on.
type transfer struct {
	transport.Request
	link    *link
	receive bool
	listed  bool
}

// goal is what a wait is for: a transfer to finish, or else a word of the board,
// which the rank at seat writes, to reach a level.
type goal struct {
	transfer *transfer
	word     *atomic.Uint64
	level    uint64
	seat     int
	peer     int
}

func (g *goal) met() bool {
	if g.transfer != nil {
		return g.transfer.Done
	}
	return g.word.Load() >= g.level
}

// driver moves one queue's transfers along while it waits.
type driver struct {
	comm  *Comm
	board *hostshm.Region // nil unless it runs collectives on one

	ctx  context.Context
	call Signature

	open   []*transfer // those that were unfinished when last seen
	pass   uint64
	watch  []transport.Watch
	parker *wait.Parker
	home   wait.Home
}

func (c *Comm) newDriver() driver { return driver{comm: c, home: wait.Home{CPU: c.homeCPU}} }

func (d *driver) send(t *transfer, l *link, buf []byte, tag uint64) {
	t.Buf, t.Tag, t.Done, t.link, t.receive = buf, tag, false, l, false
	l.conn.Send(&t.Request)
	d.list(t)
}

func (d *driver) recv(t *transfer, l *link, buf []byte) {
	t.Buf, t.Done, t.link, t.receive = buf, false, l, true
	l.conn.Recv(&t.Request)
	d.list(t)
}

func (d *driver) list(t *transfer) {
	if !t.Done && !t.listed {
		t.listed, d.open = true, append(d.open, t)
	}
}

// finish waits for one transfer.
func (d *driver) finish(t *transfer) error {
	if t.Done {
		return nil
	}
	return d.wait(&goal{transfer: t, peer: t.link.peer})
}

// finishAll waits for every transfer.
func (d *driver) finishAll() error {
	for len(d.open) > 0 {
		if err := d.finish(d.open[0]); err != nil {
			return err
		}
		d.prune()
	}
	return nil
}

// prune drops the finished transfers from the open list.
func (d *driver) prune() {
	kept := d.open[:0]
	for _, t := range d.open {
		if t.listed = !t.Done; t.listed {
			kept = append(kept, t)
		}
	}
	d.open = kept
}

// poll polls each link that has a transfer open, once.
func (d *driver) poll() (moved bool, err error) {
	d.pass++
	finished := false
	for _, t := range d.open {
		if l := t.link; !t.Done && l.pass != d.pass {
			var some bool
			some, l.lost = l.conn.Poll()
			l.pass, moved = d.pass, moved || some
		}
		if t.Done {
			finished = true
		} else if t.link.lost != nil {
			return moved, d.comm.group.Blame(t.link.peer, t.link.lost)
		}
	}
	if finished {
		d.prune()
	}
	return moved, nil
}

// wait returns when the goal is met or the call has to stop.
func (d *driver) wait(g *goal) error {
	c := d.comm
	var began, idleSince time.Time
	defer func() {
		if !began.IsZero() {
			c.meter.waited(g.peer, time.Since(began))
		}
	}()
	spins := c.pollSpins
	if len(d.open) == 0 {
		spins = 0 // the caller has spun on the flag
	}
	for idle := 0; ; idle++ {
		moved, err := d.poll()
		switch {
		case g.met():
			return nil
		case err != nil:
			return err
		case moved:
			idle, idleSince = -1, time.Time{}
		case idle < spins:
			continue
		}
		if err := d.interrupted(); err != nil {
			return err
		}
		if moved {
			continue
		}
		d.yield()
		if yields := idle - spins + 1; yields%yieldsAtOnce == 0 {
			now := time.Now()
			if began.IsZero() {
				began = now
			}
			if idleSince.IsZero() {
				idleSince = now
			}
			if now.Sub(idleSince) > yieldFor && (yields >= leastYields || !c.crowded) {
				if err := d.park(g, idleSince); err != nil {
					return err
				}
				idle, idleSince = -1, time.Time{}
			}
		}
	}
}

// yield offers the core to other threads and, where the peer or a sender may be
// a goroutine of this process, the thread to other goroutines. Otherwise that
// would only wake an idle thread to compete with the peers.
func (d *driver) yield() {
	if d.comm.sharesRuntime || workers.Load() != 0 {
		runtime.Gosched()
	}
	wait.Yield()
	d.home.Yielded()
}

// interrupted returns the reason to give up the current call, if there is one.
func (d *driver) interrupted() error {
	c := d.comm
	if d.ctx.Err() != nil {
		return c.abandon(d.ctx, d.call)
	}
	if c.closed.Load() {
		c.group.Abort(errClosedInCall)
		return ErrClosed
	}
	return c.group.Err()
}

// park sleeps until the goal is met or some bytes move.
func (d *driver) park(g *goal, since time.Time) (err error) {
	if d.parker == nil {
		if d.parker, err = wait.New(); err != nil {
			return d.comm.giveUp(err)
		}
	}
	stall := d.stall(since, g.peer)
	defer stall.end()
	if g.transfer == nil {
		defer d.board.Rise()
	}
	for {
		limit := min(max(time.Since(since)/sleepShare, shortestNap), longestSleep)
		switch covered, asked := d.arm(g); {
		case asked:
			limit = shortestNap
		case covered:
			limit = max(limit, shortestSleep)
		}
		moved, err := d.poll()
		if !moved && err == nil && !g.met() {
			d.parker.Sleep(d.watch, limit)
			// Data that has just come must not be mistaken for a stall.
			moved, err = d.poll()
		}
		switch {
		case g.met():
			return nil
		case err != nil || moved:
			return err
		}
		if err := d.interrupted(); err != nil {
			return err
		}
		stall.report()
	}
}

// arm gathers the descriptors to sleep on, and reports whether they cover all,
// and whether it has only just asked for the board's bell.
func (d *driver) arm(g *goal) (covered, asked bool) {
	d.watch, covered = d.watch[:0], true
	if g.transfer == nil {
		var bell int
		bell, asked = d.board.Sleep(g.seat)
		d.watch = append(d.watch, transport.Watch{FD: bell})
	}
	d.pass++
	for _, t := range d.open {
		if l := t.link; !t.Done && l.pass != d.pass {
			var ok bool
			d.watch, ok = l.conn.Arm(d.watch)
			l.pass, covered = d.pass, covered && ok
		}
	}
	return covered, asked
}

// quiesce takes the caller's memory back from the transports after a failure.
func (d *driver) quiesce() {
	for _, t := range d.open {
		if !t.Done {
			t.link.abort()
		}
		t.listed = false
	}
	d.open = d.open[:0]
}

func (d *driver) close() {
	if d.parker != nil {
		_ = d.parker.Close() // nothing is lost with an idle epoll set
	}
}
