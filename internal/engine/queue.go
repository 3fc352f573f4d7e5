package engine

import (
	"context"
	"errors"
	"slices"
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
	rest    func(over func() bool) // passes a short time, without keeping the core
	waits   *exec.Waits

	worker  func()
	head    *Request // the first that it runs
	standby standby

	mu      sync.Mutex
	waiting []*Request // from first on
	first   int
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
	if err := q.add(r); err != nil {
		return Failed(err)
	}
	return r
}

// taskRequests serves the calls on streams, whose ends are reported in another way.
var taskRequests = sync.Pool{New: func() any { return new(Request) }}

// pushTask is push for such a call.
func (q *queue) pushTask(ctx context.Context, call *exec.Call) error {
	r := taskRequests.Get().(*Request)
	*r = Request{ctx: ctx, call: *call}
	return q.add(r)
}

func (q *queue) add(r *Request) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for {
		was := q.state.Load()
		now := was | driving
		if was&driving != 0 {
			now |= backlog
		}
		if r.blocking {
			now |= blocking
		}
		switch {
		case was&shut != 0:
			return errs.ErrClosed
		case r.blocking && was&blocking != 0:
			return errOverlap
		case !q.state.CompareAndSwap(was, now):
			continue
		case was&driving == 0:
			q.spawn(r)
		default:
			q.watch(r)
			if q.first > len(q.waiting)/2 {
				q.waiting, q.first = slices.Delete(q.waiting, 0, q.first), 0
			}
			q.waiting = append(q.waiting, r)
		}
		return nil
	}
}

// watch makes the end of a request's context stop the calls ahead of it, which do not watch that.
func (q *queue) watch(r *Request) {
	if ctx, call := r.ctx, r.call.Signature; ctx.Done() != nil {
		r.unwatch = context.AfterFunc(ctx, func() { _ = q.abandon(ctx, call) }) // its own turn reports the error
	}
}

// spawn has a goroutine run a request, and those behind it. The queue is being driven.
func (q *queue) spawn(r *Request) {
	exec.Background.Add(1)
	if q.standby.offer(r) {
		return
	}
	if q.worker == nil {
		q.worker = q.work // once, since a method value allocates
	}
	q.head = r
	go q.worker()
}

func (q *queue) work() {
	for r := q.head; r != nil; {
		r.err = q.run(r.ctx, &r.call)
		r.ctx = nil
		r.call.Dst, r.call.Src = nil, nil
		// The queue is idle before the caller hears, so its next call runs inline.
		next := q.next(r.blocking)
		if next == nil {
			exec.Background.Add(-1)
		}
		standsBy := next == nil && (r.done == nil || CallersAreThreads && !r.blocking && r.call.Count <= shortCall)
		if r.done == nil {
			taskRequests.Put(r)
		} else {
			close(r.done)
		}
		if standsBy {
			next = q.standby.await(q.rest)
		}
		r = next
	}
}

// next ends the current call, and takes the next or leaves the queue idle.
func (q *queue) next(wasBlocking bool) *Request {
	q.mu.Lock()
	defer q.mu.Unlock()
	if wasBlocking {
		q.state.And(^uint32(blocking))
	}
	if q.first == len(q.waiting) {
		if q.state.And(^uint32(driving))&shut != 0 {
			close(q.drained)
		}
		return nil
	}
	r := q.waiting[q.first]
	q.waiting[q.first] = nil
	q.first++
	if q.first == len(q.waiting) {
		q.state.And(^uint32(backlog))
	}
	if r.unwatch != nil {
		r.unwatch()
	}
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
