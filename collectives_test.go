package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/transport"
)

// trial is one round of every collective. Its inputs differ by rank, position
// and trial, so that stale or misplaced data cannot pass.
type trial struct {
	ctx         context.Context
	c           *weft.Comm
	count, root int
	inPlace     bool
	salt        int32
}

func (t trial) input(rank, i int) int32 { return int32(i)*31 + int32(rank+1)*1000003 + t.salt }

func (t trial) sum(i int) int32 {
	n := int32(t.c.Size())
	return n*(int32(i)*31+t.salt) + n*(n+1)/2*1000003
}

// buffers lays out a call's buffers, at odd addresses. In place, the shorter is
// this rank's block of the longer.
func (t trial) buffers(dstBlocks, srcBlocks int) (dst, src []int32) {
	odd := func(blocks int) []int32 {
		raw := make([]byte, 4*blocks*t.count+8)
		return unsafe.Slice((*int32)(unsafe.Pointer(&raw[1+t.c.Rank()%3])), blocks*t.count)
	}
	dst, src = odd(dstBlocks), odd(srcBlocks)
	switch own := t.c.Rank() * t.count; {
	case !t.inPlace:
	case dstBlocks == srcBlocks:
		dst = src
	case dstBlocks > srcBlocks:
		src = dst[own:][:t.count]
	default:
		dst = src[own:][:t.count]
	}
	for i := range src {
		src[i] = t.input(t.c.Rank(), i)
	}
	return dst, src
}

func (t trial) run() error {
	ctx, c := t.ctx, t.c
	count, root := t.count, t.root
	rank, n := c.Rank(), c.Size()
	gathered := func(i int) int32 { return t.input(i/count, i%count) }
	for _, call := range []struct {
		name                 string
		dstBlocks, srcBlocks int
		rootOnly             bool
		call                 func(dst, src []int32) error
		want                 func(i int) int32
	}{
		{"AllReduce", 1, 1, false, func(d, s []int32) error { return weft.AllReduce(ctx, c, d, s, weft.Sum) }, t.sum},
		{"Reduce", 1, 1, true, func(d, s []int32) error { return weft.Reduce(ctx, c, d, s, weft.Sum, root) }, t.sum},
		{
			"ReduceScatter", 1, n, false, func(d, s []int32) error { return weft.ReduceScatter(ctx, c, d, s, weft.Sum) },
			func(i int) int32 { return t.sum(rank*count + i) },
		},
		{"AllGather", n, 1, false, func(d, s []int32) error { return weft.AllGather(ctx, c, d, s) }, gathered},
		{"Gather", n, 1, true, func(d, s []int32) error { return weft.Gather(ctx, c, d, s, root) }, gathered},
		{
			"Scatter", 1, n, false, func(d, s []int32) error { return weft.Scatter(ctx, c, d, s, root) },
			func(i int) int32 { return t.input(root, rank*count+i) },
		},
		{
			"AllToAll", n, n, false, func(d, s []int32) error { return weft.AllToAll(ctx, c, d, s) },
			func(i int) int32 { return t.input(i/count, rank*count+i%count) },
		},
		{
			"Broadcast", 1, 1, false, func(d, s []int32) error { copy(d, s); return weft.Broadcast(ctx, c, d, root) },
			func(i int) int32 { return t.input(root, i) },
		},
		{"Barrier", 0, 0, false, func(_, _ []int32) error { return c.Barrier(ctx) }, nil},
	} {
		dst, src := t.buffers(call.dstBlocks, call.srcBlocks)
		what := fmt.Sprintf("%s of %d, root %d, in place %v", call.name, count, root, t.inPlace)
		err := call.call(dst, src)
		if call.rootOnly && rank != root {
			dst = nil
		}
		if err := expect(what, err, dst, call.want); err != nil {
			return err
		}
		if !t.inPlace {
			if err := expect(what+": the input", nil, src, func(i int) int32 { return t.input(rank, i) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// trials runs every collective at each count. Ranks differ on being in place.
func trials(counts ...int) testjob.Body {
	return func(ctx context.Context, c *weft.Comm) error {
		for i, count := range counts {
			t := trial{ctx, c, count, i % c.Size(), (i>>(c.Rank()%2))%2 == 1, int32(i)}
			if err := t.run(); err != nil {
				return err
			}
		}
		return nil
	}
}

// counts straddle a cache line, a slot, a block and a tile.
func counts() []int {
	if testing.Short() {
		return []int{0, 1, 13, 1037, 40_001}
	}
	return []int{0, 1, 2, 13, 12, 260, 1036, 1037, 16_385, 16_385, 300_007, 300_007}
}

func TestCollectives(t *testing.T) {
	for _, n := range []int{1, 2, 3, 4, 7} {
		t.Run(fmt.Sprint(n), func(t *testing.T) { onEveryPath(t, n, trials(counts()...)) })
	}
	t.Run("20", func(t *testing.T) { onEveryPath(t, 20, trials(0, 3, 300, 9001)) })
}

func TestEveryAlgorithm(t *testing.T) {
	sizes := []int{0, 3, 1037, 20_001, 20_001}
	if !testing.Short() {
		sizes = append(sizes, 400_003)
	}
	for path, names := range [][]string{
		{"shared", "shared-star", "shared-split", "shared-ring", "ring", "tree"},
		{"doubling", "ring", "halving", "tree", "star", "leaders", "direct"},
		{"host-doubling", "host-ring", "host-halving", "host-tree", "ring"},
	} {
		for _, name := range names {
			t.Run(paths[path].name+"/"+name, func(t *testing.T) {
				job(t, 5, func(ctx context.Context, c *weft.Comm) error {
					return errors.Join(trials(sizes...)(ctx, c), ranOnly(c, name))
				}, paths[path].set, algo(name))
				job(t, 5, averages, paths[path].set, algo(name))
			})
		}
	}
}

// The checker proves the schedules; this holds the executor to them, on a
// transport that delays and refuses, with pipelines many tiles long.
func TestExecutorOnAnAwkwardTransport(t *testing.T) {
	for seed, name := range []string{"", "ring", "tree", "halving", "direct", "host-ring", "host-tree", "host-halving", "host-doubling"} {
		t.Run(name, func(t *testing.T) {
			awkward := faultconn.New(faultconn.Options{Name: "awkward", Seed: uint64(seed + 1)})
			plug := func(c *weft.Config) { c.Plugins = []transport.Transport{awkward} }
			job(t, 5, func(ctx context.Context, c *weft.Comm) error {
				err := trials(1, 700, 5001)(ctx, c)
				if name != "" {
					err = errors.Join(err, ranOnly(c, name))
				}
				if !slices.ContainsFunc(c.Stats().Peers, func(p weft.PeerStats) bool { return c.Transport(p.Rank) == "awkward" }) {
					err = errors.Join(err, errors.New("no connection is awkward"))
				}
				if err != nil || testing.Short() {
					return err
				}
				long := trial{ctx: ctx, c: c, count: 5<<20 + 3, inPlace: c.Rank()%2 == 0}
				dst, src := long.buffers(1, 1)
				return expect("AllReduce", weft.AllReduce(ctx, c, dst, src, weft.Sum), dst, long.sum)
			}, hosts(3), algo(name), transports("shm", "awkward"), plug)
		})
	}
}

// A root that runs ahead must not overwrite what a slow rank has yet to read.
func TestRootRunsAhead(t *testing.T) {
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		rng := rand.New(rand.NewPCG(3, 3))
		for round := range 1000 {
			count := []int{1, 5, 1000, 20_000}[rng.IntN(2+round/400)]
			root, want := round/300%3, func(i int) int { return round<<20 + i }
			buf := make([]int, count)
			if c.Rank() == root {
				buf = filled(count, want)
			}
			if err := expect("Broadcast", weft.Broadcast(ctx, c, buf, root), buf, want); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestBuffersThatOnlyTheRootNeedsAreIgnored(t *testing.T) {
	job(t, 3, func(ctx context.Context, c *weft.Comm) error {
		one, all := []int{c.Rank()}, []int{-1, -1}
		if c.Rank() == 1 {
			all = make([]int, 3)
		}
		if err := errors.Join(weft.Gather(ctx, c, all, one, 1), weft.Scatter(ctx, c, one, all, 1)); err != nil {
			return err
		}
		if one[0] != c.Rank() || c.Rank() != 1 && !slices.Equal(all, []int{-1, -1}) {
			return fmt.Errorf("got %v and %v", one, all)
		}
		return nil
	})
}

func TestAllToAllV(t *testing.T) {
	onEveryPath(t, 10, func(ctx context.Context, c *weft.Comm) error {
		for _, inPlace := range []bool{false, true} {
			// Rank 2 moves nothing, and its slices are nil.
			length := func(from, to int) int {
				switch {
				case from == 2 || to == 2:
					return 0
				case from+to == 1:
					return 200_001
				case inPlace:
					return (from + to) % 4 * 100
				}
				return (3*from + to) % 4 * 100
			}
			value := func(from, to int) func(int) int { return func(i int) int { return from<<40 + to<<32 + i } }
			dst, src := make([][]int, c.Size()), make([][]int, c.Size())
			for peer := range dst {
				if n := length(c.Rank(), peer); n > 0 {
					src[peer] = filled(n, value(c.Rank(), peer))
				}
				if n := length(peer, c.Rank()); inPlace && c.Rank()%2 == 0 {
					dst[peer] = src[peer]
				} else if n > 0 {
					dst[peer] = make([]int, n)
				}
			}
			err := weft.AllToAllV(ctx, c, dst, src)
			for peer := range dst {
				if err := expect(fmt.Sprint("from ", peer), err, dst[peer], value(peer, c.Rank())); err != nil {
					return err
				}
			}
		}
		return trials(5)(ctx, c)
	})
}

func TestPastTwoGibibytes(t *testing.T) {
	if testing.Short() {
		t.Skip("needs 4 GiB")
	}
	const count = 1<<31 + 8
	bufs := [2][]uint8{make([]uint8, count), make([]uint8, count)}
	marks := []int{0, 1 << 30, 1<<31 - 1, 1 << 31, count - 1}
	for _, path := range paths[:2] {
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			buf := bufs[c.Rank()]
			seen := func() []uint8 { return filled(len(marks), func(i int) uint8 { return buf[marks[i]] }) }
			mark := func(by uint8) {
				for i, at := range marks {
					buf[at] = by * uint8(i+1)
				}
			}
			mark(uint8(c.Rank() + 1))
			err := weft.AllReduce(ctx, c, buf, buf, weft.Sum)
			if err := expect("AllReduce", err, seen(), func(i int) uint8 { return 3 * uint8(i+1) }); err != nil {
				return err
			}
			if c.Rank() == 0 {
				mark(7)
				return weft.Send(ctx, c, buf, 1)
			}
			err = weft.Recv(ctx, c, buf, 0)
			return expect("Recv", err, seen(), func(i int) uint8 { return 7 * uint8(i+1) })
		}, path.set)
	}
}
