package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/engine/exec"
)

var errOverlap = &errs.ArgumentError{Call: "overlapping blocking collectives", Err: errors.New("another goroutine is in one on this communicator; " +
	"use the Start calls from one goroutine, or give each goroutine its own communicator with Split")}

// The bits of a queue's state.
const (
	driving  = 1 << iota // a goroutine is running a call
	blocking             // a blocking call is running or waiting
	backlog              // requests are waiting
	shut
)

// queue runs calls one at a time, in the order in which they came. A blocking
// call on an idle queue runs on its caller's goroutine, at the cost of two
// atomic operations. Other calls go to a goroutine that lives while any wait.
type queue struct {
	state atomic.Uint32

	abandon func(context.Context, exec.Signature) error
	run     func(context.Context, *exec.Call) error
	waits   *exec.Waits

	mu      sync.Mutex
	waiting []*Request
	drained chan struct{} // closed when a shut queue is no longer driven
}

// enter claims an idle queue for a blocking call, which must then leave.
func (q *queue) enter() bool { return q.state.CompareAndSwap(0, driving|blocking) }

func (q *queue) leave() {
	if !q.state.CompareAndSwap(driving|blocking, 0) {
		if next := q.next(true); next != nil {
			q.spawn(next)
		}
	}
}

// borrow runs f if the queue is idle. A call that comes meanwhile waits its turn.
func (q *queue) borrow(f func()) {
	if q.state.CompareAndSwap(0, driving) {
		f()
		if next := q.next(false); next != nil {
			q.spawn(next)
		}
	}
}

// push adds a call behind the others.
func (q *queue) push(ctx context.Context, call *exec.Call, blocks bool) *Request {
	r := &Request{ctx: ctx, call: *call, blocking: blocks, waits: q.waits, done: make(chan struct{})}
	q.mu.Lock()
	defer q.mu.Unlock()
	for {
		was := q.state.Load()
		now := was | driving
		if was&driving != 0 {
			now |= backlog
		}
		if blocks {
			now |= blocking
		}
		switch {
		case was&shut != 0:
			return Failed(errs.ErrClosed)
		case blocks && was&blocking != 0:
			return Failed(errOverlap)
		case !q.state.CompareAndSwap(was, now):
			continue
		case was&driving == 0:
			q.spawn(r)
		default:
			// The calls ahead do not watch this context, so its end must stop them.
			r.unwatch = context.AfterFunc(ctx, func() { _ = q.abandon(ctx, r.call.Signature) }) // its own turn reports the error
			q.waiting = append(q.waiting, r)
		}
		return r
	}
}

func (q *queue) spawn(r *Request) {
	exec.Background.Add(1)
	go func() {
		for r != nil {
			r.err = q.run(r.ctx, &r.call)
			r.ctx = nil
			r.call.Dst, r.call.Src = nil, nil
			// The queue is idle before the caller hears, so its next call runs inline.
			next := q.next(r.blocking)
			if next == nil {
				exec.Background.Add(-1)
			}
			close(r.done)
			r = next
		}
	}()
}

// next ends the current call, and takes the next or leaves the queue idle.
func (q *queue) next(wasBlocking bool) *Request {
	q.mu.Lock()
	defer q.mu.Unlock()
	if wasBlocking {
		q.state.And(^uint32(blocking))
	}
	if len(q.waiting) == 0 {
		if q.state.And(^uint32(driving|backlog))&shut != 0 {
			close(q.drained)
		}
		return nil
	}
	r := q.waiting[0]
	q.waiting[0] = nil
	q.waiting = q.waiting[1:]
	r.unwatch()
	return r
}

// close refuses new calls, and waits for the open ones to end.
func (q *queue) close() {
	q.mu.Lock()
	q.drained = make(chan struct{})
	was := q.state.Or(shut)
	q.mu.Unlock()
	if was&driving != 0 {
		<-q.drained
	}
}
