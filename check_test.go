package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/weftccl/weft"
)

// refused returns an error unless err is one that mentions want.
func refused(err error, want string) error {
	if err == nil || !strings.Contains(err.Error(), want) {
		return fmt.Errorf("got error %q, want one with %q", fmt.Sprint(err), want)
	}
	return nil
}

type foreignHalf uint16

func (foreignHalf) Float32() float32 { return 0 }

func TestWrongArgumentsFailAndChangeNothing(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		b, me := make([]int32, 16), c.Rank()
		var noContext context.Context
		_, _, allocErr := weft.Alloc[int32](c, -1)
		_, _, hugeErr := weft.Alloc[int32](c, 1<<50)
		vectors := func(a, b []int32) [][]int32 { return [][]int32{a, b} }
		if me == 0 {
			refused := func(err error, want string) error {
				if !errors.As(err, new(*weft.ArgumentError)) {
					return fmt.Errorf("%q is no ArgumentError", fmt.Sprint(err))
				}
				return refused(err, want)
			}
			// One rank alone errs, so a call that took a number would show later.
			if err := errors.Join(
				refused(weft.AllReduce(ctx, c, b[:3], b[4:8], weft.Sum), "dst has 3 elements and src has 4"),
				refused(weft.AllReduce(ctx, c, b[:4], b[3:7], weft.Sum), "overlap"),
				refused(weft.AllReduce(ctx, c, b[3:7], b[:4], weft.Sum), "overlap"),
				refused(weft.AllReduce(ctx, c, b, b, weft.Avg), "Avg needs floats, not int32"),
				refused(weft.AllReduce(ctx, c, b, b, weft.Op(9)), "Op(9) is no op"),
				refused(weft.AllReduce(ctx, c, []float32{}, []float32{}, weft.Xor), "needs integers or bool"),
				refused(weft.AllReduce(ctx, c, []complex64{}, []complex64{}, weft.Max), "needs an order"),
				refused(weft.AllReduce(ctx, c, []foreignHalf{}, []foreignHalf{}, weft.Sum), "another package's float"),
				refused(weft.AllReduceScaled(ctx, c, b, b, 2), "not a sum of int32"),
				refused(weft.AllReduceScaled(ctx, c, []float32{}, []float32{}, math.NaN()), "finite"),
				refused(c.DoBatch(ctx, []weft.Call{sum(b[:4]), sum(b[3:])}), "memory that another writes"),
				refused(c.StartBatch(ctx, []weft.Call{sum(b), {Kind: weft.KindSend, Root: 5}}).Wait(), "call 1 of the batch: peer 5"),
				refused(weft.AllReduce(noContext, c, b, b, weft.Sum), "context is nil"),
				refused(weft.AllReduce(ctx, nil, b, b, weft.Sum), "communicator is nil"),
				refused(weft.Reduce(ctx, c, b, b, weft.Sum, 2), "root 2 is no rank"),
				refused(weft.Reduce(ctx, c, nil, b, weft.Sum, 0), "dst has 0 elements"),
				refused(weft.ReduceScatter(ctx, c, b[:2], b[4:7], weft.Sum), "src must be 2 times"),
				refused(weft.ReduceScatter(ctx, c, b[2:4], b[:4], weft.Sum), "own block"),
				refused(weft.AllGather(ctx, c, b[:3], b[4:6]), "dst must be 2 times"),
				refused(weft.AllGather(ctx, c, b[:4], b[2:4]), "own block"),
				refused(weft.AllToAll(ctx, c, b[:3], b[4:7]), "share equally"),
				refused(weft.AllToAllV(ctx, c, [][]int32{nil}, vectors(nil, nil)), "one for each rank"),
				refused(weft.AllToAllV(ctx, c, vectors(b[:1], nil), vectors(b[2:4], nil)), "sends itself 2"),
				refused(weft.AllToAllV(ctx, c, vectors(nil, b[:4]), vectors(nil, b[3:7])), "overlaps"),
				refused(weft.AllToAllV(ctx, c, vectors(b[:2], b[1:3]), vectors(b[4:6], b[4:6])), "overlaps"),
				refused(weft.Gather(ctx, c, b[:2], b[4:6], 0), "dst must be 2 times"),
				refused(weft.Scatter(ctx, c, b[:2], b[4:6], 0), "src must be 2 times"),
				refused(weft.Broadcast(ctx, c, b, -1), "root -1 is no rank"),
				refused(weft.Send(ctx, c, b, 2), "peer 2 is no rank"),
				refused(weft.StartRecv(ctx, c, b, 1<<32).Wait(), "is no rank"),
				refused(c.Do(ctx, nil), "call is nil"),
				refused(c.Do(ctx, &weft.Call{Kind: weft.KindRecvTagged + 1}), "no such kind"),
				refused(c.Do(ctx, &weft.Call{Type: weft.TypeBool + 1}), "no element type"),
				refused(c.Do(ctx, &weft.Call{Kind: weft.KindSend, Type: weft.TypeInt64, Src: weft.Bytes(b[:3])}), "12 bytes are no whole number of int64"),
				refused(c.Start(ctx, &weft.Call{Kind: weft.KindAllToAllV, Type: weft.TypeInt16, DstBlocks: [][]byte{nil, {1}}, SrcBlocks: make([][]byte, 2)}).Wait(), "no whole number"),
				refused(allocErr, "no possible number"),
				refused(hugeErr, "more than this machine's memory"),
			); err != nil {
				return err
			}
		}
		return trials(4)(ctx, c)
	})
}

func TestFieldsThatAKindDoesNotUseMayDiffer(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		all := []int16{int16(c.Rank()), int16(c.Rank())}
		gather := weft.Call{Kind: weft.KindAllGather, Type: weft.TypeInt16, Op: weft.Op(9 * c.Rank()), Root: -c.Rank()}
		gather.Dst, gather.Src = weft.Bytes(all), weft.Bytes(all[c.Rank():][:1])
		err := errors.Join(c.Do(ctx, &gather), c.Do(ctx, &weft.Call{Kind: weft.KindBarrier, Type: weft.Type(c.Rank())}))
		return expect("AllGather", err, all, func(i int) int16 { return int16(i) })
	})
}
