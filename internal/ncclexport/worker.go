//go:build linux

package ncclexport

import (
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// spin is how long a worker looks for more work before it parks.
const spin = 30 * time.Microsecond

// A piece is a message, or a part of one, on one worker.
type piece struct {
	transport.Request
	of *message
}

// A worker is one connection and the goroutine that drives it.
type worker struct {
	comm     *comm
	link     *link
	sending  bool
	next     func() (piece, bool) // takes a piece that is waiting for the worker
	finished func(*piece)

	inbox    chan piece     // feeds next, but for the worker that reads NCCL's queue
	asleep   *atomic.Uint32 // spares a system call while the worker runs
	wakeup   wait.Event     // an eventfd, so that C can signal it too
	parker   *wait.Parker
	stopping atomic.Bool
	stopped  chan struct{}

	// No message has two pieces on one worker, so these always fit.
	open       [MaxRequests]piece
	head, tail uint64
	watches    []transport.Watch
	failed     bool
}

// newWorker takes over link, even if it fails.
func (c *comm) newWorker(link *link, asleep *atomic.Uint32) (*worker, error) {
	w := &worker{comm: c, link: link, sending: c.queue.Sending != 0, finished: c.finished, asleep: asleep, stopped: make(chan struct{})}
	var err error
	if w.wakeup, err = wait.NewEvent(); err == nil {
		if w.parker, err = wait.New(); err == nil {
			return w, nil
		}
		_ = w.wakeup.Close()
	}
	link.close(wait.Ended)
	return nil, err
}

// wake follows the handing over of work.
func (w *worker) wake() {
	if w.asleep.Swap(0) != 0 {
		w.wakeup.Signal()
	}
}

func (w *worker) give(p piece) {
	w.inbox <- p
	w.wake()
}

func (w *worker) fromInbox() (piece, bool) {
	select {
	case p := <-w.inbox:
		return p, true
	default:
		return piece{}, false
	}
}

// stop ends the goroutine, and leaves the connection to the caller.
func (w *worker) stop() {
	w.stopping.Store(true)
	w.wake()
	<-w.stopped
}

func (w *worker) run() {
	defer close(w.stopped)
	debug.SetPanicOnFault(true) // the buffers are NCCL's
	for err := w.serve(); err != nil; err = w.serve() {
		// Closed first, so that NCCL gets no buffer back that may yet be touched.
		w.failed = true
		w.link.close(wait.Ended)
		w.comm.report(fmt.Errorf("lost the connection: %w", err))
	}
}

// serve returns nil when told to stop.
func (w *worker) serve() (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	backoff := wait.Backoff{YieldFor: spin}
	for !w.stopping.Load() {
		moved, err := w.step()
		switch {
		case err != nil:
			return err
		case moved:
			backoff.Reset()
		case backoff.Next() == wait.Parking:
			if err := w.park(); err != nil {
				return err
			}
			backoff.Reset()
		}
	}
	return nil
}

// step posts new pieces, polls, and reports the pieces that are through. A
// worker that has failed reports them all at once, without Done.
func (w *worker) step() (moved bool, err error) {
	for p, ok := w.next(); ok; p, ok = w.next() {
		slot := &w.open[w.tail%MaxRequests]
		*slot = p
		moved = true
		w.tail++
		switch {
		case w.failed:
		case w.sending:
			w.link.conn.Send(&slot.Request)
		default:
			w.link.conn.Recv(&slot.Request)
		}
	}
	moved = w.retire() || moved
	if w.head == w.tail {
		return moved, nil
	}
	polled, err := w.link.conn.Poll()
	return w.retire() || polled || moved, err
}

func (w *worker) retire() (moved bool) {
	for ; w.head != w.tail && (w.failed || w.open[w.head%MaxRequests].Done); w.head++ {
		w.finished(&w.open[w.head%MaxRequests])
		moved = true
	}
	return moved
}

func (w *worker) park() error {
	w.asleep.Store(1)
	defer w.asleep.Store(0)
	limit := time.Hour
	w.watches = append(w.watches[:0], transport.Watch{FD: int(w.wakeup)})
	if w.head != w.tail {
		var armed bool
		w.watches, armed = w.link.conn.Arm(w.watches)
		if !armed {
			limit = wait.ShortestNap
		}
	}
	if moved, err := w.step(); moved || err != nil || w.stopping.Load() {
		return err
	}
	w.parker.Sleep(w.watches, limit)
	w.wakeup.Clear()
	return nil
}
