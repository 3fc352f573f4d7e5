package weft

import (
	"context"
	"slices"

	"github.com/weftccl/weft/internal/engine"
)

// Request is a call that runs in the background, in its turn among the other
// calls of its communicator. Its buffers are not the caller's until it has ended.
type Request struct{ call *engine.Request }

// Wait blocks until the call has ended, and returns its error. Requests may be
// waited for in any order, more than once, and from any goroutine.
func (r *Request) Wait() error { return r.call.Wait() }

// Done returns a channel that is closed when the call has ended.
func (r *Request) Done() <-chan struct{} { return r.call.Done() }

// StartAllReduce begins [AllReduce] in the background.
func StartAllReduce[T Elem](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.start(ctx, &args{kind: allReduce, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), op: op})
}

// StartReduce begins [Reduce] in the background.
func StartReduce[T Elem](ctx context.Context, c *Comm, dst, src []T, op Op, root int) *Request {
	return c.start(ctx, &args{kind: reduceTo, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), op: op, root: root})
}

// StartReduceScatter begins [ReduceScatter] in the background.
func StartReduceScatter[T Elem](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.start(ctx, &args{kind: reduceScatter, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), op: op})
}

// StartAllGather begins [AllGather] in the background.
func StartAllGather[T Elem](ctx context.Context, c *Comm, dst, src []T) *Request {
	return c.start(ctx, &args{kind: allGather, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src)})
}

// StartAllToAll begins [AllToAll] in the background.
func StartAllToAll[T Elem](ctx context.Context, c *Comm, dst, src []T) *Request {
	return c.start(ctx, &args{kind: allToAll, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src)})
}

// StartAllToAllV begins [AllToAllV] in the background.
func StartAllToAllV[T Elem](ctx context.Context, c *Comm, dst, src [][]T) *Request {
	return c.start(ctx, &args{kind: allToAllV, elem: elemOf[T](), dst: bufferOf(slices.Clone(dst)), src: bufferOf(slices.Clone(src))})
}

// StartGather begins [Gather] in the background.
func StartGather[T Elem](ctx context.Context, c *Comm, dst, src []T, root int) *Request {
	return c.start(ctx, &args{kind: gather, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), root: root})
}

// StartScatter begins [Scatter] in the background.
func StartScatter[T Elem](ctx context.Context, c *Comm, dst, src []T, root int) *Request {
	return c.start(ctx, &args{kind: scatter, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), root: root})
}

// StartBroadcast begins [Broadcast] in the background.
func StartBroadcast[T Elem](ctx context.Context, c *Comm, buf []T, root int) *Request {
	return c.start(ctx, &args{kind: broadcast, elem: elemOf[T](), dst: bufferOf(buf), root: root})
}

// StartSend begins [Send] in the background.
func StartSend[T Elem](ctx context.Context, c *Comm, buf []T, peer int) *Request {
	return c.start(ctx, &args{kind: send, elem: elemOf[T](), dst: bufferOf(buf), root: peer})
}

// StartRecv begins [Recv] in the background.
func StartRecv[T Elem](ctx context.Context, c *Comm, buf []T, peer int) *Request {
	return c.start(ctx, &args{kind: recv, elem: elemOf[T](), dst: bufferOf(buf), root: peer})
}

// StartBarrier begins [Comm.Barrier] in the background.
func StartBarrier(ctx context.Context, c *Comm) *Request { return c.start(ctx, &args{kind: barrier}) }
