package weft

import "context"

// AllReduce combines every rank's src with op, element by element, into every
// rank's dst. All the ranks get the same bits.
func AllReduce[T Elem](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.do(ctx, &args{kind: allReduce, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), op: op})
}

// Reduce is AllReduce with a result for root alone.
func Reduce[T Elem](ctx context.Context, c *Comm, dst, src []T, op Op, root int) error {
	return c.do(ctx, &args{kind: reduceTo, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), op: op, root: root})
}

// ReduceScatter combines every rank's src with op, and gives block r of the
// result to rank r. src is Size times as long as dst.
func ReduceScatter[T Elem](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.do(ctx, &args{kind: reduceScatter, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), op: op})
}

// AllGather copies rank r's src to block r of every rank's dst, which is Size
// times as long.
func AllGather[T Elem](ctx context.Context, c *Comm, dst, src []T) error {
	return c.do(ctx, &args{kind: allGather, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src)})
}

// AllToAll copies block j of rank i's src to block i of rank j's dst. Both
// buffers hold Size blocks of equal length.
func AllToAll[T Elem](ctx context.Context, c *Comm, dst, src []T) error {
	return c.do(ctx, &args{kind: allToAll, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src)})
}

// AllToAllV copies rank i's src[j] to rank j's dst[i], which must be as long.
// Any of them may be empty, and dst[j] may be the same slice as src[j].
func AllToAllV[T Elem](ctx context.Context, c *Comm, dst, src [][]T) error {
	return c.do(ctx, &args{kind: allToAllV, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src)})
}

// Gather is AllGather with a result for root alone.
func Gather[T Elem](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.do(ctx, &args{kind: gather, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), root: root})
}

// Scatter copies block r of root's src to rank r's dst. src is Size times as
// long as dst.
func Scatter[T Elem](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.do(ctx, &args{kind: scatter, elem: elemOf[T](), dst: bufferOf(dst), src: bufferOf(src), root: root})
}

// Broadcast copies root's buf to every other rank's.
func Broadcast[T Elem](ctx context.Context, c *Comm, buf []T, root int) error {
	return c.do(ctx, &args{kind: broadcast, elem: elemOf[T](), dst: bufferOf(buf), root: root})
}

// Send copies buf to peer's next Recv from this rank, whose buffer must have the
// same type and length. It returns when buf may be reused. For a large message,
// or one behind many that peer has yet to receive, that can be only after peer has
// called Recv; two ranks that exchange such messages use StartSend or StartRecv.
// peer may be this rank.
func Send[T Elem](ctx context.Context, c *Comm, buf []T, peer int) error {
	return c.do(ctx, &args{kind: send, elem: elemOf[T](), dst: bufferOf(buf), root: peer})
}

// Recv fills buf from peer's next Send to this rank.
func Recv[T Elem](ctx context.Context, c *Comm, buf []T, peer int) error {
	return c.do(ctx, &args{kind: recv, elem: elemOf[T](), dst: bufferOf(buf), root: peer})
}

// Barrier returns once every rank has called it.
func (c *Comm) Barrier(ctx context.Context) error { return c.do(ctx, &args{kind: barrier}) }
