//go:build linux

package ncclexport

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/transport"
)

const (
	// spin is how long a lane looks for more work before it parks.
	spin = 30 * time.Microsecond

	// nap stands in for parking on a connection that has no descriptor.
	nap = 100 * time.Microsecond
)

// A piece is a message, or a part of one, on one lane.
type piece struct {
	transport.Request
	of *message
}

// A lane is one connection and the goroutine that drives it.
type lane struct {
	link     *link
	sending  bool
	next     func() (piece, bool) // takes a piece that is waiting for the lane
	finished func(*piece)
	broke    func(error)

	inbox    chan piece // feeds next, but for the lane that reads NCCL's queue
	sleeper  *sleeper
	stopping atomic.Bool
	stopped  chan struct{}

	// No message has two pieces on one lane, so these always fit.
	open       [MaxRequests]piece
	head, tail uint64
	watches    []transport.Watch
	failed     bool
}

func (l *lane) give(p piece) {
	l.inbox <- p
	l.sleeper.ring()
}

func (l *lane) fromInbox() (piece, bool) {
	select {
	case p := <-l.inbox:
		return p, true
	default:
		return piece{}, false
	}
}

// stop ends the goroutine, and leaves the connection to the caller.
func (l *lane) stop() {
	l.stopping.Store(true)
	l.sleeper.ring()
	<-l.stopped
}

func (l *lane) run() {
	defer close(l.stopped)
	debug.SetPanicOnFault(true) // the buffers are NCCL's
	for err := l.serve(); err != nil; err = l.serve() {
		// Closed first, so that NCCL gets no buffer back that may yet be touched.
		l.failed = true
		l.link.close(abandon())
		l.broke(err)
	}
}

// serve returns nil when told to stop.
func (l *lane) serve() (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	var idleSince time.Time
	for !l.stopping.Load() {
		moved, err := l.step()
		switch {
		case err != nil:
			return err
		case moved:
			idleSince = time.Time{}
		case idleSince.IsZero():
			idleSince = time.Now()
		case time.Since(idleSince) > spin:
			if err := l.park(); err != nil {
				return err
			}
			idleSince = time.Time{}
		}
	}
	return nil
}

// step posts new pieces, polls, and reports the pieces that are through. A
// lane that has failed reports them all at once, without Done.
func (l *lane) step() (moved bool, err error) {
	for p, ok := l.next(); ok; p, ok = l.next() {
		slot := &l.open[l.tail%MaxRequests]
		*slot, moved = p, true
		l.tail++
		switch {
		case l.failed:
		case l.sending:
			l.link.conn.Send(&slot.Request)
		default:
			l.link.conn.Recv(&slot.Request)
		}
	}
	if moved = l.retire() || moved; l.head == l.tail {
		return moved, nil
	}
	polled, err := l.link.conn.Poll()
	return l.retire() || polled || moved, err
}

func (l *lane) retire() (moved bool) {
	for ; l.head != l.tail && (l.failed || l.open[l.head%MaxRequests].Done); l.head++ {
		l.finished(&l.open[l.head%MaxRequests])
		moved = true
	}
	return moved
}

func (l *lane) park() error {
	l.sleeper.asleep.Store(1)
	defer l.sleeper.asleep.Store(0)
	limit := time.Hour
	l.watches = append(l.watches[:0], transport.Watch{FD: l.sleeper.bell})
	if l.head != l.tail {
		var armed bool
		if l.watches, armed = l.link.conn.Arm(l.watches); !armed {
			limit = nap
		}
	}
	if moved, err := l.step(); moved || err != nil || l.stopping.Load() {
		return err
	}
	l.sleeper.sleep(l.watches, limit)
	return nil
}

// abandon returns a context under which Close waits for nothing.
func abandon() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}
