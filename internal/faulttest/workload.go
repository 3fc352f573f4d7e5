// Package faulttest runs jobs through weft's public API while things go wrong
// around them. Its tests, and the soak in bench, are the proof of the fault page.
package faulttest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/weftccl/weft"
)

// errWrong reports a call that succeeded with the wrong data.
var errWrong = errors.New("wrong result")

// Workload is a seeded sequence of calls of every kind and many sizes, with
// every element of every result checked.
type Workload struct {
	Seed     uint64
	MaxBytes int // of one rank's block

	src, dst []int32
}

// Step runs one call, which is the same on all ranks that pass the same step.
func (w *Workload) Step(ctx context.Context, c *weft.Comm, step int64) error {
	rng := rand.New(rand.NewPCG(w.Seed, uint64(step)))
	rank, size := c.Rank(), c.Size()
	n := rng.IntN(w.MaxBytes/4) >> rng.IntN(16)
	root := rng.IntN(size)
	salt := rng.Int32()
	if rng.IntN(4) == 0 {
		n = w.MaxBytes/4 - rng.IntN(16)
	}
	if len(w.src) < n*size {
		w.src, w.dst = make([]int32, n*size), make([]int32, n*size)
	}

	// Element i of a rank's input, and of the sum of all inputs.
	input := func(rank, i int) int32 { return (salt + int32(i)*7) * int32(2*rank+1) }
	sum := func(i int) int32 { return (salt + int32(i)*7) * int32(size*size) }
	buffers := func(dstBlocks, srcBlocks int) (dst, src []int32) {
		dst, src = w.dst[:n*dstBlocks], w.src[:n*srcBlocks]
		clear(dst)
		for i := range src {
			src[i] = input(rank, i)
		}
		return dst, src
	}
	check := func(name string, err error, got []int32, want func(i int) int32) error {
		for i := 0; err == nil && i < len(got); i++ {
			if got[i] != want(i) {
				err = fmt.Errorf("%w: step %d, %s of %d: element %d is %d, not %d", errWrong, step, name, n, i, got[i], want(i))
			}
		}
		return err
	}
	atRoot := func(dst []int32) []int32 {
		if rank != root {
			return nil
		}
		return dst
	}
	gathered := func(i int) int32 { return input(i/n, i%n) }

	switch rng.IntN(12) {
	case 0:
		_, buf := buffers(0, 1)
		return check("Broadcast", weft.Broadcast(ctx, c, buf, root), buf, func(i int) int32 { return input(root, i) })
	case 1:
		dst, src := buffers(1, 1)
		return check("Reduce", weft.Reduce(ctx, c, dst, src, weft.Sum, root), atRoot(dst), sum)
	case 2:
		dst, src := buffers(1, size)
		return check("ReduceScatter", weft.ReduceScatter(ctx, c, dst, src, weft.Sum), dst, func(i int) int32 { return sum(rank*n + i) })
	case 3:
		dst, src := buffers(size, 1)
		return check("AllGather", weft.AllGather(ctx, c, dst, src), dst, gathered)
	case 4:
		dst, src := buffers(size, size)
		return check("AllToAll", weft.AllToAll(ctx, c, dst, src), dst, func(i int) int32 { return input(i/n, rank*n+i%n) })
	case 5:
		dst, src := buffers(size, 1)
		return check("Gather", weft.Gather(ctx, c, dst, src, root), atRoot(dst), gathered)
	case 6:
		dst, src := buffers(1, size)
		return check("Scatter", weft.Scatter(ctx, c, dst, src, root), dst, func(i int) int32 { return input(root, rank*n+i) })
	case 7:
		dst, src := buffers(1, 1)
		from := (rank + size - root) % size
		send := weft.StartSend(ctx, c, src, (rank+root)%size)
		err := weft.Recv(ctx, c, dst, from)
		if err != nil && ctx.Err() != nil { // which by itself breaks nothing
			c.Abort(err)
		}
		if sendErr := send.Wait(); err == nil {
			err = sendErr
		}
		return check("Send", err, dst, func(i int) int32 { return input(from, i) })
	case 8:
		_, buf := buffers(0, 1)
		return check("StartAllReduce in place", weft.StartAllReduce(ctx, c, buf, buf, weft.Sum).Wait(), buf, sum)
	default:
		dst, src := buffers(1, 1)
		return check("AllReduce", weft.AllReduce(ctx, c, dst, src, weft.Sum), dst, sum)
	}
}

// shrinkAndResume shrinks a broken communicator until the survivors have agreed on the
// step to go on from, which is the earliest that any of them has yet to finish.
// It closes each communicator that it replaces, and returns the last.
func shrinkAndResume(ctx context.Context, c *weft.Comm, step int64) (_ *weft.Comm, resume int64, _ error) {
	for {
		smaller, err := c.Shrink(ctx)
		if err != nil {
			return c, step, err
		}
		_ = c.Close()
		c = smaller
		steps := []int64{step}
		err = weft.AllReduce(ctx, c, steps, steps, weft.Min)
		if _, again := errors.AsType[*weft.RankError](err); !again || ctx.Err() != nil {
			return c, steps[0], err
		}
	}
}
