package weft_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftccl/weft"
)

func sum[T weft.Value](buf []T) weft.Call {
	return weft.Call{Kind: weft.KindAllReduce, Type: weft.TypeOf[T](), Dst: weft.Bytes(buf), Src: weft.Bytes(buf)}
}

// seededCalls returns collectives of every kind, the same on each rank but for their data.
func seededCalls(c *weft.Comm, seed uint64) (calls []weft.Call) {
	r := rand.New(rand.NewPCG(seed, 0))
	for i := range 120 {
		call := weft.Call{Kind: weft.Kind(r.IntN(int(weft.KindBarrier) + 1)), Type: weft.TypeFloat32, Root: r.IntN(2)}
		count := []int{0, 1, 7, 300, 9000}[r.IntN(5)]
		if r.IntN(3) == 0 {
			call.Scale = weft.ScaleBy(float64(c.Rank()))
		}
		data := func(blocks int) []byte {
			return weft.Bytes(filled(blocks*count, func(k int) float32 { return float32(c.Rank()*1000 + i + k) }))
		}
		dstBlocks, srcBlocks := call.Kind.Blocks(c.Size(), call.Root == c.Rank())
		call.Dst, call.Src = data(dstBlocks), data(srcBlocks)
		if inPlace := r.IntN(2) == 0; inPlace && dstBlocks == srcBlocks {
			call.Dst = call.Src
		}
		calls = append(calls, call)
	}
	return calls
}

func TestABatchGivesWhatItsCallsWould(t *testing.T) {
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		for seed := range uint64(2) {
			apart, batch := seededCalls(c, seed), seededCalls(c, seed)
			for i := range apart {
				if err := c.Do(ctx, &apart[i]); err != nil {
					return err
				}
			}
			before := c.Stats().Calls
			run := c.DoBatch
			if seed == 1 {
				run = func(ctx context.Context, calls []weft.Call) error { return c.StartBatch(ctx, calls).Wait() }
			}
			if err := run(ctx, batch); err != nil {
				return err
			}
			if ran := c.Stats().Calls - before; ran > 90 {
				return fmt.Errorf("%d calls ran as %d", len(batch), ran)
			}
			for i, call := range batch {
				if !bytes.Equal(call.Dst, apart[i].Dst) || !bytes.Equal(call.Src, apart[i].Src) {
					return fmt.Errorf("seed %d: call %d, a %v of %d bytes, differs", seed, i, call.Kind, len(call.Dst))
				}
			}
		}
		return nil
	})
}

func TestSmallCallsAreFusedUpToALimit(t *testing.T) {
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) error {
		all := filled(1500*256, func(i int) int32 { return int32(i) })
		var calls []weft.Call
		for part := range slices.Chunk(all, 256) {
			calls = append(calls, sum(part))
		}
		err := c.DoBatch(ctx, calls)
		if ran := c.Stats().Calls; ran != 2 {
			return fmt.Errorf("1,500 calls of 1 KiB ran as %d, want 2", ran)
		}
		return expect("the batch", err, all, func(i int) int32 { return int32(2 * i) })
	})
}

func TestBatchedSendsDoNotWaitForEachOther(t *testing.T) {
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) error {
		out, in := slices.Repeat([]byte{byte(c.Rank())}, 8<<20), make([]byte, 8<<20)
		one := []int32{1}
		err := c.DoBatch(ctx, []weft.Call{
			{Kind: weft.KindSend, Src: out, Root: 1 - c.Rank()}, sum(one), {Kind: weft.KindRecv, Dst: in, Root: 1 - c.Rank()},
		})
		return errors.Join(c.StartBatch(ctx, nil).Wait(),
			expect("Recv", err, in, func(int) byte { return byte(1 - c.Rank()) }), expect("AllReduce", err, one, func(int) int32 { return 2 }))
	})
}

func TestBatchesThatAreCutDifferentlyDoNotMatch(t *testing.T) {
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) error {
		buf, cut := make([]int32, 8), 3+c.Rank()
		if err := c.DoBatch(ctx, []weft.Call{sum(buf[:cut]), sum(buf[cut:])}); !errors.As(err, new(*weft.MismatchError)) {
			return fmt.Errorf("got %q, want a MismatchError", fmt.Sprint(err))
		}
		return nil
	})
}
