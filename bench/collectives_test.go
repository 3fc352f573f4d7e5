package bench_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// Rank r's input is all r+1. last is what rank 0's output must end in.
var collectiveCalls = []struct {
	name string
	last float32
	call func(ctx context.Context, c *weft.Comm, dst, src []float32) error
}{
	{"allreduce", 3, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		return weft.AllReduce(ctx, c, dst, src, weft.Sum)
	}},
	{"allreduce-async", 3, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		return weft.StartAllReduce(ctx, c, dst, src, weft.Sum).Wait()
	}},
	{"reduce", 3, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		return weft.Reduce(ctx, c, dst, src, weft.Sum, 0)
	}},
	{"reducescatter", 3, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		return weft.ReduceScatter(ctx, c, dst[len(dst)/2:], src, weft.Sum)
	}},
	{"broadcast", 2, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		if c.Rank() == 1 {
			dst = src
		}
		return weft.Broadcast(ctx, c, dst, 1)
	}},
	{"allgather", 2, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		return weft.AllGather(ctx, c, dst, src[len(src)/2:])
	}},
	{"gather", 2, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		return weft.Gather(ctx, c, dst, src[len(src)/2:], 0)
	}},
	{"scatter", 2, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		return weft.Scatter(ctx, c, dst[len(dst)/2:], src, 1)
	}},
	{"alltoall", 2, weft.AllToAll[float32]},
	{"sendrecv", 2, func(ctx context.Context, c *weft.Comm, dst, src []float32) error {
		if c.Rank() == 1 {
			return weft.Send(ctx, c, src, 0)
		}
		return weft.Recv(ctx, c, dst, 1)
	}},
}

// BenchmarkCollectives runs two ranks in this process, so that the allocations are those of both.
func BenchmarkCollectives(b *testing.B) {
	for _, transport := range []string{"shm", "socket"} {
		b.Run(transport, func(b *testing.B) {
			pair := joinPair(b, transport)
			for _, coll := range collectiveCalls {
				for _, size := range []human.Size{8, 1 << 10, 64 << 10, 1 << 20, 16 << 20} {
					b.Run(coll.name+"/"+sizeName(size), func(b *testing.B) {
						var dst, src [2][]float32
						for rank := range pair {
							dst[rank] = make([]float32, size/4)
							src[rank] = slices.Repeat([]float32{float32(rank + 1)}, int(size/4))
						}
						b.SetBytes(int64(size))
						timeBoth(b, func(ctx context.Context, rank int) error { return coll.call(ctx, pair[rank], dst[rank], src[rank]) })
						if got := dst[0][size/4-1]; got != coll.last {
							b.Fatalf("the result ends in %v, want %v", got, coll.last)
						}
					})
				}
			}
			b.Run("barrier", func(b *testing.B) {
				timeBoth(b, func(ctx context.Context, rank int) error { return pair[rank].Barrier(ctx) })
			})
		})
	}
}

// BenchmarkPingPong times a round trip with plain calls, with tags, and with wildcards.
func BenchmarkPingPong(b *testing.B) {
	for _, transport := range []string{"shm", "socket"} {
		pair := joinPair(b, transport)
		for _, size := range []human.Size{8, 1 << 10, 64 << 10, 1 << 20, 16 << 20} {
			for _, way := range []string{"plain", "tagged", "any"} {
				b.Run(transport+"/"+sizeName(size)+"/"+way, func(b *testing.B) {
					out, in := slices.Repeat([]byte{7}, int(size)), [2][]byte{make([]byte, size), make([]byte, size)}
					b.SetBytes(2 * int64(size))
					timeBoth(b, func(ctx context.Context, rank int) error {
						c := pair[rank]
						if rank == 0 {
							return errors.Join(ping(ctx, c, way, out), pong(ctx, c, way, in[0]))
						}
						return errors.Join(pong(ctx, c, way, in[1]), ping(ctx, c, way, in[1]))
					})
					if !slices.Equal(in[0], out) {
						b.Fatal("the message came back changed")
					}
				})
			}
		}
	}
}

func ping(ctx context.Context, c *weft.Comm, way string, buf []byte) error {
	if way == "plain" {
		return weft.Send(ctx, c, buf, 1-c.Rank())
	}
	return weft.SendTagged(ctx, c, buf, 1-c.Rank(), 5)
}

func pong(ctx context.Context, c *weft.Comm, way string, buf []byte) (err error) {
	switch way {
	case "plain":
		err = weft.Recv(ctx, c, buf, 1-c.Rank())
	case "tagged":
		_, err = weft.RecvTagged(ctx, c, buf, 1-c.Rank(), 5)
	default:
		_, err = weft.RecvTagged(ctx, c, buf, weft.AnyRank, weft.AnyTag)
	}
	return err
}

// BenchmarkBatch times 100 allreduces of 1 KiB, one by one and as a batch.
func BenchmarkBatch(b *testing.B) {
	for _, transport := range []string{"shm", "socket"} {
		pair := joinPair(b, transport)
		for _, way := range []string{"apart", "batch"} {
			b.Run(transport+"/"+way, func(b *testing.B) {
				var calls [2][]weft.Call
				var sums [2][100][256]float32
				for rank := range pair {
					src := weft.Bytes(slices.Repeat([]float32{float32(rank + 1)}, 256))
					for i := range sums[rank] {
						calls[rank] = append(calls[rank], weft.Call{Type: weft.TypeFloat32, Dst: weft.Bytes(sums[rank][i][:]), Src: src})
					}
				}
				timeBoth(b, func(ctx context.Context, rank int) (err error) {
					if way == "batch" {
						return pair[rank].DoBatch(ctx, calls[rank])
					}
					for i := 0; i < len(calls[rank]) && err == nil; i++ {
						err = pair[rank].Do(ctx, &calls[rank][i])
					}
					return err
				})
				if got := sums[0][99][255]; got != 3 {
					b.Fatalf("the last sum is %v, want 3", got)
				}
			})
		}
	}
}

// timeBoth times b.N calls on both ranks, after one that makes the connections.
func timeBoth(b *testing.B, call func(ctx context.Context, rank int) error) {
	ctx := b.Context()
	b.ReportAllocs()
	for _, calls := range []int{1, b.N} {
		b.ResetTimer()
		onEach(b, 2, func(rank int) (err error) {
			for i := 0; i < calls && err == nil; i++ {
				err = call(ctx, rank)
			}
			return err
		})
	}
}

func joinPair(b *testing.B, transport string) []*weft.Comm {
	pair, errs := testjob.Join(b.Context(), 2, func(cfg *weft.Config) { cfg.Transports = []string{transport} })
	if err := errors.Join(errs...); err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { onEach(b, 2, func(rank int) error { return pair[rank].Close() }) })
	return pair
}

func onEach(tb testing.TB, n int, do func(rank int) error) {
	errs := make([]error, n)
	testrank.Each(n, func(rank int) { errs[rank] = do(rank) })
	if err := errors.Join(slices.Compact(errs)...); err != nil {
		tb.Fatalf("%.500s", err)
	}
}

// sizeName is a size as a benchmark's name holds it.
func sizeName(size human.Size) string { return strings.ReplaceAll(size.String(), " ", "") }
