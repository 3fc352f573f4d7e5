package engine

import (
	"cmp"
	"context"

	"github.com/weftccl/weft/internal/engine/exec"
)

// Request is a call that runs in the background.
type Request struct {
	// A collective has these,
	ctx      context.Context
	call     exec.Call
	blocking bool
	unwatch  func() bool
	waits    *exec.Waits

	transfer *exec.Transfer // a send or a receive has only this,
	parts    []*Request     // and a batch has these.

	outcome *exec.Outcome // of calls on a stream, in place of all the rest

	done chan struct{}
	err  error
}

// Failed returns a request that has ended with err.
func Failed(err error) *Request {
	r := &Request{done: make(chan struct{}), err: err}
	close(r.done)
	return r
}

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} {
	switch {
	case r.transfer != nil:
		return r.transfer.Done()
	case r.outcome != nil:
		return r.outcome.Done()
	}
	return r.done
}

func (r *Request) ended() bool {
	select {
	case <-r.Done():
		return true
	default:
		return false
	}
}

// result follows the end of the call.
func (r *Request) result() (exec.Status, error) {
	switch {
	case r.transfer != nil:
		return r.transfer.Result()
	case r.outcome != nil:
		return r.outcome.Status(), r.outcome.Err()
	}
	return exec.Status{}, r.err
}

// Status is zero unless the call is a RecvTagged that has succeeded.
func (r *Request) Status() (status exec.Status) {
	if r.ended() {
		status, _ = r.result()
	}
	return status
}

// Wait blocks until the call has ended.
func (r *Request) Wait() error { return r.WaitContext(context.Background()) }

// WaitContext is Wait, unless ctx ends while the call goes on.
func (r *Request) WaitContext(ctx context.Context) error {
	r.await(ctx)
	if !r.ended() {
		return ctx.Err()
	}
	_, err := r.result()
	return err
}

// await also makes it known that somebody is waiting.
func (r *Request) await(ctx context.Context) {
	switch {
	case r.ended():
		return
	case r.transfer != nil:
		r.transfer.Wait(ctx)
		return
	case r.waits != nil:
		defer r.waits.Leave(r.waits.Enter(ctx, nil))
	}
	for _, part := range r.parts {
		part.await(ctx)
	}
	select {
	case <-r.Done():
	case <-ctx.Done():
	}
}

// join returns a request that ends when all the parts have, with the first one's error.
func join(parts []*Request) *Request {
	all := &Request{parts: parts, done: make(chan struct{})}
	go func() {
		for _, part := range parts {
			<-part.Done()
			_, err := part.result()
			all.err = cmp.Or(all.err, err)
		}
		close(all.done)
	}()
	return all
}
