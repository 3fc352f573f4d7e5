package weft

import (
	"context"

	"github.com/weftccl/weft/internal/engine"
)

// Request is a call that runs in the background, in its turn among the other
// calls of its communicator. Its buffers are not the caller's until it has ended.
type Request struct{ call *engine.Request }

// Wait blocks until the call has ended, and returns its error. Requests may be
// waited for in any order, more than once, and from any goroutine.
func (r *Request) Wait() error { return r.call.Wait() }

// WaitContext is Wait, but returns ctx's error if ctx ends first. That changes
// nothing: the call goes on, keeps its buffers, and may be waited for again.
func (r *Request) WaitContext(ctx context.Context) error {
	if ctx == nil {
		return &ArgumentError{Call: "WaitContext", Err: errNoContext}
	}
	return r.call.WaitContext(ctx)
}

// Done returns a channel that is closed when the call has ended. Weft cannot see
// who waits on it, so a receive that has not matched does not time out there.
func (r *Request) Done() <-chan struct{} { return r.call.Done() }

// Status describes the message of a [StartRecvTagged] that has succeeded. It does
// not wait, and is otherwise zero.
func (r *Request) Status() Status { return Status(r.call.Status()) }

// StartAllReduce begins [AllReduce] in the background.
func StartAllReduce[T Value](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.Start(ctx, &Call{Kind: KindAllReduce, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Op: op})
}

// StartReduce begins [Reduce] in the background.
func StartReduce[T Value](ctx context.Context, c *Comm, dst, src []T, op Op, root int) *Request {
	return c.Start(ctx, &Call{Kind: KindReduce, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Op: op, Root: root})
}

// StartReduceScatter begins [ReduceScatter] in the background.
func StartReduceScatter[T Value](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.Start(ctx, &Call{Kind: KindReduceScatter, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Op: op})
}

// StartAllGather begins [AllGather] in the background.
func StartAllGather[T Value](ctx context.Context, c *Comm, dst, src []T) *Request {
	return c.Start(ctx, &Call{Kind: KindAllGather, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src)})
}

// StartAllToAll begins [AllToAll] in the background.
func StartAllToAll[T Value](ctx context.Context, c *Comm, dst, src []T) *Request {
	return c.Start(ctx, &Call{Kind: KindAllToAll, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src)})
}

// StartAllToAllV begins [AllToAllV] in the background.
func StartAllToAllV[T Value](ctx context.Context, c *Comm, dst, src [][]T) *Request {
	return startWithLists(ctx, c, &Call{Kind: KindAllToAllV}, dst, src)
}

// StartAllGatherV begins [AllGatherV] in the background.
func StartAllGatherV[T Value](ctx context.Context, c *Comm, dst [][]T, src []T) *Request {
	return startWithLists(ctx, c, &Call{Kind: KindAllGatherV, Src: Bytes(src)}, dst, nil)
}

// StartReduceScatterV begins [ReduceScatterV] in the background.
func StartReduceScatterV[T Value](ctx context.Context, c *Comm, dst []T, src [][]T, op Op) *Request {
	return startWithLists(ctx, c, &Call{Kind: KindReduceScatterV, Dst: Bytes(dst), Op: op}, nil, src)
}

// StartGatherV begins [GatherV] in the background.
func StartGatherV[T Value](ctx context.Context, c *Comm, dst [][]T, src []T, root int) *Request {
	return startWithLists(ctx, c, &Call{Kind: KindGatherV, Src: Bytes(src), Root: root}, dst, nil)
}

// StartScatterV begins [ScatterV] in the background.
func StartScatterV[T Value](ctx context.Context, c *Comm, dst []T, src [][]T, root int) *Request {
	return startWithLists(ctx, c, &Call{Kind: KindScatterV, Dst: Bytes(dst), Root: root}, nil, src)
}

func startWithLists[T Value](ctx context.Context, c *Comm, call *Call, dst, src [][]T) *Request {
	setLists(call, new([][]byte), dst, src)
	return c.Start(ctx, call)
}

// StartGather begins [Gather] in the background.
func StartGather[T Value](ctx context.Context, c *Comm, dst, src []T, root int) *Request {
	return c.Start(ctx, &Call{Kind: KindGather, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Root: root})
}

// StartScatter begins [Scatter] in the background.
func StartScatter[T Value](ctx context.Context, c *Comm, dst, src []T, root int) *Request {
	return c.Start(ctx, &Call{Kind: KindScatter, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Root: root})
}

// StartBroadcast begins [Broadcast] in the background.
func StartBroadcast[T Value](ctx context.Context, c *Comm, buf []T, root int) *Request {
	return c.Start(ctx, &Call{Kind: KindBroadcast, Type: TypeOf[T](), Dst: Bytes(buf), Root: root})
}

// StartBarrier begins [Comm.Barrier] in the background.
func StartBarrier(ctx context.Context, c *Comm) *Request {
	return c.Start(ctx, &Call{Kind: KindBarrier})
}
