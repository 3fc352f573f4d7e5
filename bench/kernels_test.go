package bench_test

import (
	"crypto/subtle"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/tools/bench"
)

// kernelBlock is how much of a buffer one call gets, as in a collective.
const kernelBlock = 128 << 10

var floatTypes = []reduce.Type{reduce.Float16, reduce.BFloat16, reduce.Float32, reduce.Float64}

// floats returns that many bytes of one value.
func floats(t reduce.Type, value float32, size int) []byte {
	half, wide := reduce.ToFloat16(value), float64(value)
	if t == reduce.BFloat16 {
		half = reduce.ToBFloat16(value)
	}
	one := map[int]unsafe.Pointer{2: unsafe.Pointer(&half), 4: unsafe.Pointer(&value), 8: unsafe.Pointer(&wide)}[t.Size()]
	return slices.Repeat(unsafe.Slice((*byte)(one), t.Size()), size/t.Size())
}

func checkFloats(b *testing.B, got []byte, t reduce.Type, want float32) {
	b.Helper()
	if !slices.Equal(got, floats(t, want, len(got))) {
		b.Fatalf("the result is not %v throughout", want)
	}
}

func byteAt(buf []byte, at int) unsafe.Pointer { return unsafe.Pointer(&buf[at]) }

func inBlocks(size int, f func(at, n int)) time.Duration {
	start := time.Now()
	for at := 0; at < size; at += kernelBlock {
		f(at, min(kernelBlock, size-at))
	}
	return time.Since(start)
}

// BenchmarkKernelCall shows the fixed cost of a call, and the speed in cache.
func BenchmarkKernelCall(b *testing.B) {
	for _, size := range []int{8, 64, 1 << 10, 64 << 10} {
		for _, t := range floatTypes {
			b.Run(fmt.Sprintf("%s/%v/%dB", reduce.InstructionSet(), t, size), func(b *testing.B) {
				x, y := byteAt(floats(t, 3, size), 0), byteAt(floats(t, 5, size), 0)
				sum := make([]byte, size)
				pair := reduce.For(t, reduce.Sum).Pair
				b.SetBytes(int64(size))
				b.ReportAllocs()
				for b.Loop() {
					pair(byteAt(sum, 0), x, y, size)
				}
				checkFloats(b, sum, t, 8)
			})
		}
	}
}

// BenchmarkKernelMemory runs each float kernel on buffers larger than the cache,
// in turn with the local-add limit, and reports the median of their ratios as
// %limit. The limit is the faster of a float32 add and the standard library's
// XOR, which moves the same bytes and does next to no arithmetic. Streamed
// stores are held to a streamed add.
func BenchmarkKernelMemory(b *testing.B) {
	const size = 128 << 20
	out := make([]byte, size)
	add := reduce.For(reduce.Float32, reduce.Sum)
	results := map[reduce.Op]float32{reduce.Sum: 8, reduce.Prod: 15, reduce.Min: 3, reduce.Max: 5, reduce.Avg: 4}
	for _, t := range floatTypes {
		var x, y []byte
		srcs := make([]unsafe.Pointer, 2)
		pass := func(k *reduce.Kernel, mean, stream bool) time.Duration {
			return inBlocks(size, func(at, n int) {
				srcs[0], srcs[1] = byteAt(x, at), byteAt(y, at)
				if mean {
					k.Mean(byteAt(out, at), nil, srcs, nil, 2, n, stream)
				} else {
					k.Fold(byteAt(out, at), nil, srcs, n, stream)
				}
			})
		}
		run := func(name string, op reduce.Op, stream bool) {
			b.Run(fmt.Sprintf("%s/%v/%v/%s", reduce.InstructionSet(), t, op, name), func(b *testing.B) {
				if x == nil {
					x, y = floats(t, 3, size), floats(t, 5, size)
				}
				var ratios, speeds []float64
				for b.Loop() {
					xor := inBlocks(size, func(at, n int) { subtle.XORBytes(out[at:], x[at:at+n], y[at:]) })
					limit := min(xor, pass(add, false, stream))
					took := pass(reduce.For(t, op), op == reduce.Avg, stream).Seconds()
					ratios = append(ratios, 100*limit.Seconds()/took)
					speeds = append(speeds, size/took/1e6)
				}
				checkFloats(b, out, t, results[op])
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(bench.Median(speeds), "MB/s")
				b.ReportMetric(bench.Median(ratios), "%limit")
			})
		}
		for op := range reduce.Avg + 1 {
			run("cached", op, false)
			run("streamed", op, true)
		}
	}
}

// BenchmarkKernelTee is the last step of an allreduce: the input comes from
// memory, the partial sum is in cache, and the result goes to both.
func BenchmarkKernelTee(b *testing.B) {
	k := reduce.For(reduce.Float32, reduce.Sum)
	for _, size := range []int{16 << 20, 128 << 20} {
		for _, stream := range []bool{false, true} {
			b.Run(fmt.Sprintf("%s/%dMiB/stream=%v", reduce.InstructionSet(), size>>20, stream), func(b *testing.B) {
				in, out := floats(reduce.Float32, 3, size), floats(reduce.Float32, 0, size)
				partial, slot := floats(reduce.Float32, 5, kernelBlock), make([]byte, kernelBlock)
				b.SetBytes(int64(size))
				b.ReportAllocs()
				for b.Loop() {
					inBlocks(size, func(at, n int) {
						k.Tee(byteAt(slot, 0), byteAt(out, at), byteAt(partial, 0), byteAt(in, at), n, stream)
					})
				}
				checkFloats(b, out, reduce.Float32, 8)
			})
		}
	}
}

// BenchmarkKernelFold sums sources that another core has just written. It
// reports the bytes read in a second, without the time spent writing.
func BenchmarkKernelFold(b *testing.B) {
	if runtime.GOMAXPROCS(0) < 2 {
		b.Skip("needs two cores")
	}
	const size = 32 << 10
	for _, sources := range []int{2, 4, 8, 16} {
		b.Run(fmt.Sprintf("%s/%d", reduce.InstructionSet(), sources), func(b *testing.B) {
			ones := floats(reduce.Float32, 1, sources*size)
			slots, sum := make([]byte, sources*size), make([]byte, size)
			var srcs []unsafe.Pointer
			for i := range sources {
				srcs = append(srcs, byteAt(slots, i*size))
			}
			var full, stop atomic.Bool
			defer stop.Store(true)
			go func() {
				for !stop.Load() {
					if !full.Load() {
						copy(slots, ones)
						full.Store(true)
					}
				}
			}()
			var took time.Duration
			for b.Loop() {
				for !full.Load() {
					continue
				}
				start := time.Now()
				reduce.For(reduce.Float32, reduce.Sum).Fold(byteAt(sum, 0), nil, srcs, size, false)
				took += time.Since(start)
				full.Store(false)
			}
			checkFloats(b, sum, reduce.Float32, float32(sources))
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N*len(slots))/took.Seconds()/1e6, "MB/s")
		})
	}
}
