package weft

import (
	"context"
	"sync"
)

// AllReduce combines every rank's src with op, element by element, into every
// rank's dst. All the ranks get the same bits.
func AllReduce[T Value](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.Do(ctx, &Call{Kind: KindAllReduce, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Op: op})
}

// AllReduceScaled is AllReduce with Sum, of each rank's src times that rank's scale.
// Unlike scaling the result, that keeps a sum of small floats in their range.
func AllReduceScaled[T Value](ctx context.Context, c *Comm, dst, src []T, scale float64) error {
	return c.Do(ctx, &Call{Kind: KindAllReduce, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Scale: ScaleBy(scale)})
}

// Reduce is AllReduce with a result for root alone.
func Reduce[T Value](ctx context.Context, c *Comm, dst, src []T, op Op, root int) error {
	return c.Do(ctx, &Call{Kind: KindReduce, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Op: op, Root: root})
}

// ReduceScatter combines every rank's src with op, and gives block r of the
// result to rank r. src is Size times as long as dst.
func ReduceScatter[T Value](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.Do(ctx, &Call{Kind: KindReduceScatter, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Op: op})
}

// AllGather copies rank r's src to block r of every rank's dst, which is Size
// times as long.
func AllGather[T Value](ctx context.Context, c *Comm, dst, src []T) error {
	return c.Do(ctx, &Call{Kind: KindAllGather, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src)})
}

// AllToAll copies block j of rank i's src to block i of rank j's dst. Both
// buffers hold Size blocks of equal length.
func AllToAll[T Value](ctx context.Context, c *Comm, dst, src []T) error {
	return c.Do(ctx, &Call{Kind: KindAllToAll, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src)})
}

// AllToAllV copies rank i's src[j] to rank j's dst[i], which must be as long.
// Any of them may be empty, and dst[j] may be the same slice as src[j].
func AllToAllV[T Value](ctx context.Context, c *Comm, dst, src [][]T) error {
	return withLists(ctx, c, &Call{Kind: KindAllToAllV}, dst, src)
}

// AllGatherV is AllGather with blocks of any lengths. It copies rank r's src to every
// rank's dst[r], which must be as long. src may be the same slice as dst[Rank].
func AllGatherV[T Value](ctx context.Context, c *Comm, dst [][]T, src []T) error {
	return withLists(ctx, c, &Call{Kind: KindAllGatherV, Src: Bytes(src)}, dst, nil)
}

// ReduceScatterV is ReduceScatter with blocks of any lengths. It combines every rank's
// src[r] into rank r's dst, which must be as long. dst may be the same slice as src[Rank].
func ReduceScatterV[T Value](ctx context.Context, c *Comm, dst []T, src [][]T, op Op) error {
	return withLists(ctx, c, &Call{Kind: KindReduceScatterV, Dst: Bytes(dst), Op: op}, nil, src)
}

// GatherV is AllGatherV with a result for root alone. The other ranks' dst is ignored.
func GatherV[T Value](ctx context.Context, c *Comm, dst [][]T, src []T, root int) error {
	return withLists(ctx, c, &Call{Kind: KindGatherV, Src: Bytes(src), Root: root}, dst, nil)
}

// ScatterV copies root's src[r] to rank r's dst, which must be as long. The other
// ranks' src is ignored. On the root, dst may be the same slice as src[root].
func ScatterV[T Value](ctx context.Context, c *Comm, dst []T, src [][]T, root int) error {
	return withLists(ctx, c, &Call{Kind: KindScatterV, Dst: Bytes(dst), Root: root}, nil, src)
}

var blockLists = sync.Pool{New: func() any { return new([][]byte) }}

// withLists runs a call on lists of blocks.
func withLists[T Value](ctx context.Context, c *Comm, call *Call, dst, src [][]T) error {
	lists := blockLists.Get().(*[][]byte)
	setLists(call, lists, dst, src)
	err := c.Do(ctx, call)
	clear(*lists)
	blockLists.Put(lists)
	return err
}

// setLists gives a call its type and its blocks, which it keeps in lists.
func setLists[T Value](call *Call, lists *[][]byte, dst, src [][]T) {
	all := (*lists)[:0]
	for _, blocks := range [...][][]T{dst, src} {
		for _, block := range blocks {
			all = append(all, Bytes(block))
		}
	}
	*lists = all
	call.Type = TypeOf[T]()
	call.DstBlocks, call.SrcBlocks = all[:len(dst)], all[len(dst):]
}

// Gather is AllGather with a result for root alone.
func Gather[T Value](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.Do(ctx, &Call{Kind: KindGather, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Root: root})
}

// Scatter copies block r of root's src to rank r's dst. src is Size times as
// long as dst.
func Scatter[T Value](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.Do(ctx, &Call{Kind: KindScatter, Type: TypeOf[T](), Dst: Bytes(dst), Src: Bytes(src), Root: root})
}

// Broadcast copies root's buf to every other rank's.
func Broadcast[T Value](ctx context.Context, c *Comm, buf []T, root int) error {
	return c.Do(ctx, &Call{Kind: KindBroadcast, Type: TypeOf[T](), Dst: Bytes(buf), Root: root})
}

// Barrier returns once every rank has called it.
func (c *Comm) Barrier(ctx context.Context) error { return c.Do(ctx, &Call{Kind: KindBarrier}) }
