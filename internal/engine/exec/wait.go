package exec

import (
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

const (
	pollSpins = 128 // polls that moved nothing, before the first yield; pausing between them gains nothing

	// A yield costs little when nobody wants the core, and waking a parked rank
	// costs tens of microseconds, so yielding goes on for a while.
	yieldFor = time.Millisecond

	// On an oversubscribed host one yield can outlast yieldFor.
	oversubscribedYields = 64

	// checkEvery is how often a parked rank wakes to look at its context and its
	// communicator, which, unlike being woken by them, allocates nothing.
	checkEvery = 20 * time.Millisecond
)

// goal is what a wait is for: a transfer to finish, or else a word of a shared
// region, which a local rank writes, to reach a value.
type goal struct {
	peer     int
	transfer *transfer

	region    *hostshm.Region
	localRank int
	word      *atomic.Uint64
	value     uint64
}

func (g *goal) met() bool {
	if g.transfer != nil {
		return g.transfer.Done
	}
	return g.word.Load() >= g.value
}

// backoff returns the stages of a wait, which spins first if that can pay.
func (e *Env) backoff(spins bool) wait.Backoff {
	switch {
	case e.Throttled: // yielding would use up the quota that the awaited rank needs
		return wait.Backoff{}
	case e.Oversubscribed:
		return wait.Backoff{YieldFor: yieldFor, MinYields: oversubscribedYields}
	case spins:
		return wait.Backoff{YieldFor: yieldFor, Spins: pollSpins}
	}
	return wait.Backoff{YieldFor: yieldFor}
}

// wait returns when the goal is met or the call has to stop.
func (d *driver) wait(g *goal) error {
	backoff := d.backoff(len(d.open) > 0) // otherwise the caller has spun on the flag
	var began time.Time
	defer func() {
		if !began.IsZero() {
			d.Meter.waited(g.peer, time.Since(began))
		}
	}()
	for {
		moved, err := d.poll()
		if g.met() {
			return nil
		}
		if err != nil {
			return err
		}
		stage := backoff.After(moved)
		if stage == wait.Spinning && !moved {
			continue
		}
		if err := d.interrupted(); err != nil {
			return err
		}
		if began.IsZero() {
			began = backoff.Since()
		}
		switch stage {
		case wait.Spinning:
		case wait.Yielding:
			d.yield(&d.home)
		case wait.Parking:
			if err := d.park(g, &backoff); err != nil {
				return err
			}
			backoff.Reset()
		}
	}
}

// yield offers the core to other threads and, where the peer or a sender may be
// a goroutine of this process, the thread to other goroutines. Otherwise that
// would only wake an idle thread to compete with the peers.
func (e *Env) yield(home *wait.Home) {
	if e.SharesRuntime || Background.Load() != 0 {
		runtime.Gosched()
	}
	wait.Yield()
	home.Yielded()
}

// YieldUntil gives the core to others until over, or until a call that waited would park.
func (e *Env) YieldUntil(over func() bool) {
	for backoff := e.backoff(false); !over() && backoff.Next() != wait.Parking; {
		if e.SharesRuntime {
			runtime.Gosched()
		}
		wait.Yield()
	}
}

// park sleeps until the goal is met or some bytes move.
func (d *driver) park(g *goal, backoff *wait.Backoff) (err error) {
	if d.parker == nil {
		if d.parker, err = wait.New(); err != nil {
			return d.giveUp(err)
		}
	}
	stall := d.stall(backoff.Since(), g.peer)
	defer stall.end()
	d.journal.parks.Add(1)
	defer d.journal.parks.Add(1)
	if g.region != nil {
		stall.region = g.region
		defer g.region.CancelWake()
	}
	for {
		limit := d.arm(g, backoff.Nap())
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
		if err := d.interruptedWaiting(g.peer, stall.since); err != nil {
			return err
		}
		// What a dead rank wrote to a shared region is there already.
		if g.region != nil && d.Group.Fault() != nil && d.Group.Died(g.peer) && !g.met() {
			return d.Group.GiveUp(d.seq())
		}
		stall.report()
	}
}

// arm gathers the descriptors to sleep on, and returns how long to sleep: only
// for a nap, unless one of them is sure to become ready.
func (d *driver) arm(g *goal, nap time.Duration) time.Duration {
	limit := max(nap, checkEvery)
	d.watch = d.watch[:0]
	if g.region != nil {
		fd, sure := g.region.RequestWake(g.localRank)
		d.watch = append(d.watch, transport.Watch{FD: fd})
		if !sure {
			limit = wait.ShortestNap
		}
	}
	d.pass++
	for _, t := range d.open {
		if l := t.link; !t.Done && l.Pass != d.pass {
			l.Pass = d.pass
			var sure bool
			d.watch, sure = l.Conn.Arm(d.watch)
			if !sure {
				limit = min(limit, nap)
			}
		}
	}
	return limit
}

// connected waits until a link is ready for use.
func (d *driver) connected(l *link.Link) error {
	if !l.IsReady() {
		stall := d.stall(time.Now(), l.Peer)
		defer stall.end()
		tick := time.NewTicker(checkEvery)
		defer tick.Stop()
		// Ticks are dropped while this process is starved, so that time is held against nobody.
		for waited := checkEvery; !l.IsReady(); waited += checkEvery {
			select {
			case <-l.Ready:
			case <-tick.C:
				if err := d.interruptedWaiting(l.Peer, time.Now().Add(-waited)); err != nil {
					return err
				}
				stall.report()
			}
		}
	}
	switch {
	case l.Err == nil:
		return nil
	case d.Closed.Load():
		return d.interrupted()
	case errs.IsSetting(l.Err) && !d.explained(l.Peer):
		return d.giveUp(l.Err)
	default:
		return d.Group.Blame(l.Peer, l.Err, d.impatience())
	}
}

// explained reports whether the group's fault may have made peer leave. A plugin
// takes that for a fault of its own.
func (d *driver) explained(peer int) bool {
	_ = d.Group.Mismatch(d.seq(), peer, d.impatience()) // the news may still be on its way
	_, mismatch := errors.AsType[*errs.MismatchError](d.Group.Fault())
	return mismatch || d.Group.Died(peer)
}
