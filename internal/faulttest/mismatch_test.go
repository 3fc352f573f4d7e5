package faulttest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft"
)

type call struct {
	name  string
	count int
	float bool
	op    weft.Op
	root  int
}

var names = []string{"AllReduce", "ReduceScatter", "Reduce", "Broadcast", "Gather", "Scatter", "AllGather", "AllToAll", "AllToAllV", "Barrier", "Split"}

func (k call) run(ctx context.Context, c *weft.Comm) error {
	if k.float {
		return run[float32](ctx, c, k)
	}
	return run[int32](ctx, c, k)
}

func run[T weft.Elem](ctx context.Context, c *weft.Comm, k call) error {
	one := func() []T { return slices.Repeat([]T{T(c.Rank() + 1)}, k.count) }
	all := func() []T { return slices.Repeat(one(), c.Size()) }
	got := one()
	fromRoot := func(err error) error {
		if err == nil && slices.ContainsFunc(got, func(v T) bool { return v != T(k.root+1) }) {
			return errWrong
		}
		return err
	}
	switch k.name {
	case "AllReduce":
		return weft.AllReduce(ctx, c, one(), one(), k.op)
	case "ReduceScatter":
		return weft.ReduceScatter(ctx, c, one(), all(), k.op)
	case "Reduce":
		return weft.Reduce(ctx, c, one(), one(), k.op, k.root)
	case "Broadcast":
		return fromRoot(weft.Broadcast(ctx, c, got, k.root))
	case "Gather":
		return weft.Gather(ctx, c, all(), one(), k.root)
	case "Scatter":
		return fromRoot(weft.Scatter(ctx, c, got, all(), k.root))
	case "AllGather":
		return weft.AllGather(ctx, c, all(), one())
	case "AllToAll":
		return weft.AllToAll(ctx, c, all(), all())
	case "AllToAllV":
		var dst, src [][]T
		for range c.Size() {
			dst, src = append(dst, one()), append(src, one())
		}
		return weft.AllToAllV(ctx, c, dst, src)
	case "Split":
		child, err := c.Split(ctx, 0, 0)
		_ = child.Close()
		return err
	}
	return c.Barrier(ctx)
}

// maySucceed reports whether a rank's result is right whatever the others called:
// it has none, or it comes from one rank that made the same call.
func maySucceed(calls []call, rank int) bool {
	switch k := calls[rank]; k.name {
	case "Reduce", "Gather":
		return rank != k.root
	case "Broadcast", "Scatter":
		return calls[k.root] == k
	}
	return false
}

// checkMismatch has one rank make the odd call, and the rest the usual one.
func checkMismatch(t *testing.T, p path, size, oddRank int, usual, odd call) {
	calls := make([]call, size)
	for rank := range calls {
		calls[rank] = usual
	}
	calls[oddRank] = odd
	p.inProcess(t, size, func(ctx context.Context, c *weft.Comm) {
		what := fmt.Sprintf("rank %d of %d, where rank %d calls %+v and the rest %+v", c.Rank(), size, oddRank, odd, usual)
		err := calls[c.Rank()].run(ctx, c)
		if err == nil && maySucceed(calls, c.Rank()) {
			err = c.Barrier(ctx)
		}
		e, ok := errors.AsType[*weft.MismatchError](err)
		if !ok || e.Calls[0] == e.Calls[1] || e.Ranks[0] != oddRank && e.Ranks[1] != oddRank {
			t.Errorf("%s: got %v", what, err)
			return
		}
		for i, rank := range e.Ranks {
			if name, _, _ := strings.Cut(e.Calls[i], "("); name != calls[rank].name || !strings.Contains(e.Error(), e.Calls[i]) {
				t.Errorf("%s: the error shows another call: %v", what, err)
			}
		}
	})
}

func TestMismatchedCalls(t *testing.T) {
	t.Parallel()
	counts := []int{0, 1, 1000, 1024, 20_000, 600_000}
	cases := 25
	if testing.Short() {
		cases = 8
	}
	onEveryPath(t, func(t *testing.T, p path) {
		several(cases, func(seed int) {
			rng := rand.New(rand.NewPCG(uint64(seed), 1))
			size := 2 + rng.IntN(4)
			usual := call{count: counts[rng.IntN(len(counts))], op: weft.Sum, root: rng.IntN(size)}
			odd := usual
			among := func(names []string) { usual.name = names[rng.IntN(len(names))]; odd.name = usual.name }
			switch seed % 5 {
			case 0:
				for among(names); odd.name == usual.name; {
					odd.name = names[rng.IntN(len(names))]
				}
			case 1:
				for among(names[:9]); odd.count == usual.count; {
					odd.count = counts[rng.IntN(len(counts))]
				}
			case 2:
				among(names[:9])
				odd.float = true
			case 3:
				among(names[:3])
				odd.op = weft.Max
			case 4:
				among(names[2:6])
				odd.root = (usual.root + 1) % size
			}
			checkMismatch(t, p, size, rng.IntN(size), usual, odd)
		})
	})
}

func TestMismatchedSendAndRecv(t *testing.T) {
	onEveryPath(t, func(t *testing.T, p path) {
		for _, count := range []int{999, 1 << 20} {
			p.inProcess(t, 3, func(ctx context.Context, c *weft.Comm) {
				var err error
				switch c.Rank() {
				case 0:
					err = weft.Send(ctx, c, make([]int32, count), 1)
				case 1:
					err = weft.Recv(ctx, c, make([]int32, 1000), 0)
				}
				if err == nil && c.Rank() != 1 {
					err = c.Barrier(ctx)
				}
				if _, ok := errors.AsType[*weft.MismatchError](err); !ok || !strings.Contains(err.Error(), fmt.Sprint(count)) || !strings.Contains(err.Error(), "1000") {
					t.Errorf("rank %d: got %v", c.Rank(), err)
				}
			})
		}
	})
}

// A mismatch that only some ranks see reaches the rest at their next call, which
// holds only if a barrier waits for everybody.
func TestNoRankLeavesABarrierBeforeAllHaveCome(t *testing.T) {
	onEveryPath(t, func(t *testing.T, p path) {
		for _, size := range []int{3, 4, 7} {
			var arrived atomic.Int64
			p.inProcess(t, size, func(ctx context.Context, c *weft.Comm) {
				for late := range size {
					if c.Rank() == late {
						time.Sleep(15 * time.Millisecond)
					}
					arrived.Add(1)
					if err := c.Barrier(ctx); err != nil || arrived.Load() < int64(size*(late+1)) {
						t.Errorf("rank %d of %d did not wait for rank %d: %v", c.Rank(), size, late, err)
					}
				}
			})
		}
	})
}
