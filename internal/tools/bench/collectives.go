package bench

import (
	"context"

	"github.com/weftccl/weft"
)

// collective says how to size and rate a call.
type collective struct {
	name    string
	reduces bool
	// blocked collectives have a block for each rank in their larger buffer.
	blocked bool
	// busFactor turns algorithm bandwidth into bus bandwidth, as nccl-tests does.
	busFactor func(ranks float64) float64
}

func whole(float64) float64       { return 1 }
func allButOwn(n float64) float64 { return (n - 1) / n }

var collectives = []*collective{
	{"allreduce", true, false, func(n float64) float64 { return 2 * allButOwn(n) }},
	{"reduce", true, false, whole},
	{"reducescatter", true, true, allButOwn},
	{"broadcast", false, false, whole},
	{"allgather", false, true, allButOwn},
	{"gather", false, true, allButOwn},
	{"scatter", false, true, allButOwn},
	{"alltoall", false, true, allButOwn},
	{"alltoallv", false, true, allButOwn},
	{"barrier", false, false, whole},
	{"pingpong", false, false, whole},
}

func (c *collective) blocks(ranks int) int {
	if c.blocked {
		return ranks
	}
	return 1
}

// allRanks as a span's origin stands for the reduction over all ranks.
const allRanks = -1

// A span is part of a buffer that holds, or must come to hold, one block of one rank's input.
type span[T weft.Elem] struct {
	data          []T
	origin, block int
}

// A trial is one collective at one size, as one rank sees it.
type trial[T weft.Elem] struct {
	inputs, outputs []span[T]
	// repeat makes the call this many times. The loop is inside so that only
	// the call itself is timed.
	repeat func(calls int) error
}

// call holds the arguments of a trial. src and dst are the same buffer in place.
type call[T weft.Elem] struct {
	c           *weft.Comm
	dst, src    []T
	count, root int
	op          weft.Op
	inPlace     bool
}

func (a call[T]) trial(ctx context.Context, name string) trial[T] {
	return map[string]func(context.Context) trial[T]{
		"allreduce": a.allReduce, "reduce": a.reduce, "reducescatter": a.reduceScatter,
		"broadcast": a.broadcast, "allgather": a.allGather, "gather": a.gather, "scatter": a.scatter,
		"alltoall": a.allToAll, "alltoallv": a.allToAllV, "barrier": a.barrier, "pingpong": a.pingPong,
	}[name](ctx)
}

func one[T weft.Elem](data []T, origin, block int) []span[T] { return []span[T]{{data, origin, block}} }

// own returns the small buffer of a blocked collective: in place, it is this rank's block.
func (a call[T]) own(buf []T) []T {
	if a.inPlace {
		buf = buf[a.c.Rank()*a.count:]
	}
	return buf[:a.count]
}

// toEach cuts buf into this rank's blocks for each rank.
func (a call[T]) toEach(buf []T) (spans []span[T]) {
	for peer := range a.c.Size() {
		spans = append(spans, span[T]{buf[peer*a.count:][:a.count], a.c.Rank(), peer})
	}
	return spans
}

// fromEach cuts buf into the given block of each rank.
func (a call[T]) fromEach(buf []T, block int) (spans []span[T]) {
	for peer := range a.c.Size() {
		spans = append(spans, span[T]{buf[peer*a.count:][:a.count], peer, block})
	}
	return spans
}

func (a call[T]) atRoot(spans []span[T]) []span[T] {
	if a.c.Rank() != a.root {
		return nil
	}
	return spans
}

func (a call[T]) allReduce(ctx context.Context) trial[T] {
	c, dst, src, op := a.c, a.dst, a.src, a.op
	return trial[T]{one(src, c.Rank(), 0), one(dst, allRanks, 0), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.AllReduce(ctx, c, dst, src, op)
		}
		return err
	}}
}

func (a call[T]) reduce(ctx context.Context) trial[T] {
	c, dst, src, op, root := a.c, a.dst, a.src, a.op, a.root
	return trial[T]{one(src, c.Rank(), 0), a.atRoot(one(dst, allRanks, 0)), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.Reduce(ctx, c, dst, src, op, root)
		}
		return err
	}}
}

func (a call[T]) reduceScatter(ctx context.Context) trial[T] {
	c, dst, src, op := a.c, a.own(a.dst), a.src, a.op
	return trial[T]{a.toEach(src), one(dst, allRanks, c.Rank()), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.ReduceScatter(ctx, c, dst, src, op)
		}
		return err
	}}
}

func (a call[T]) broadcast(ctx context.Context) trial[T] {
	c, buf, root := a.c, a.dst, a.root
	return trial[T]{a.atRoot(one(buf, root, 0)), one(buf, root, 0), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.Broadcast(ctx, c, buf, root)
		}
		return err
	}}
}

func (a call[T]) allGather(ctx context.Context) trial[T] {
	c, dst, src := a.c, a.dst, a.own(a.src)
	return trial[T]{one(src, c.Rank(), 0), a.fromEach(dst, 0), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.AllGather(ctx, c, dst, src)
		}
		return err
	}}
}

func (a call[T]) gather(ctx context.Context) trial[T] {
	c, dst, src, root := a.c, a.dst, a.own(a.src), a.root
	return trial[T]{one(src, c.Rank(), 0), a.atRoot(a.fromEach(dst, 0)), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.Gather(ctx, c, dst, src, root)
		}
		return err
	}}
}

func (a call[T]) scatter(ctx context.Context) trial[T] {
	c, dst, src, root := a.c, a.own(a.dst), a.src, a.root
	return trial[T]{a.atRoot(a.toEach(src)), one(dst, root, c.Rank()), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.Scatter(ctx, c, dst, src, root)
		}
		return err
	}}
}

func (a call[T]) allToAll(ctx context.Context) trial[T] {
	c, dst, src := a.c, a.dst, a.src
	return trial[T]{a.toEach(src), a.fromEach(dst, c.Rank()), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.AllToAll(ctx, c, dst, src)
		}
		return err
	}}
}

// allToAllV sends blocks of a half and of one and a half counts in turn, so
// that each rank sends and receives as much as in allToAll.
func (a call[T]) allToAllV(ctx context.Context) trial[T] {
	c, me, n := a.c, a.c.Rank(), a.c.Size()
	length := func(from, to int) int {
		hops := (to - from + n) % n
		if hops == 0 && n%2 == 1 {
			return a.count
		}
		return a.count + (hops%2*2-1)*(a.count/2)
	}
	var t trial[T]
	dst, src := make([][]T, n), make([][]T, n)
	for peer := range n {
		src[peer], a.src = a.src[:length(me, peer)], a.src[length(me, peer):]
		dst[peer], a.dst = a.dst[:length(peer, me)], a.dst[length(peer, me):]
		t.inputs = append(t.inputs, span[T]{src[peer], me, peer})
		t.outputs = append(t.outputs, span[T]{dst[peer], peer, me})
	}
	t.repeat = func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = weft.AllToAllV(ctx, c, dst, src)
		}
		return err
	}
	return t
}

func (a call[T]) barrier(ctx context.Context) trial[T] {
	c := a.c
	return trial[T]{repeat: func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = c.Barrier(ctx)
		}
		return err
	}}
}

// pingPong makes round trips in all pairs of neighbours at once. An odd rank out rests.
func (a call[T]) pingPong(ctx context.Context) trial[T] {
	c, dst, src, me := a.c, a.dst, a.src, a.c.Rank()
	peer := me ^ 1
	if peer == c.Size() {
		return trial[T]{repeat: func(int) error { return nil }}
	}
	if me > peer {
		return trial[T]{nil, one(dst, peer, 0), func(calls int) (err error) {
			for ; calls > 0 && err == nil; calls-- {
				if err = weft.Recv(ctx, c, dst, peer); err == nil {
					err = weft.Send(ctx, c, dst, peer)
				}
			}
			return err
		}}
	}
	return trial[T]{one(src, me, 0), one(dst, me, 0), func(calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			if err = weft.Send(ctx, c, src, peer); err == nil {
				err = weft.Recv(ctx, c, dst, peer)
			}
		}
		return err
	}}
}
