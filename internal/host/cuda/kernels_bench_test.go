package cuda_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
)

// timeStream times calls that are enqueued back to back, until the stream has done them all.
func (r *kernelRig) timeStream(b *testing.B, call func()) {
	call()
	r.wait()
	b.ResetTimer()
	for range b.N {
		call()
	}
	r.wait()
	b.StopTimer()
}

// BenchmarkKernels counts the bytes that are read and those that are written.
func BenchmarkKernels(b *testing.B) {
	const most = 128 << 20
	for _, c := range []struct {
		name          string
		work          ptx.Work
		sources, skew int
	}{
		{"copy", ptx.Work{Routine: ptx.Copy}, 1, 0},
		{"copy-skew1", ptx.Work{Routine: ptx.Copy}, 1, 1},
		{"copy-skew4", ptx.Work{Routine: ptx.Copy}, 1, 4},
		{"sum-float32", ptx.Work{Routine: ptx.Fold, Type: reduce.Float32}, 2, 0},
		{"sum-float32-select", ptx.Work{Routine: ptx.Fold, Type: reduce.Float32, Select: 1}, 2, 0},
		{"sum-float32-skew4", ptx.Work{Routine: ptx.Fold, Type: reduce.Float32}, 2, 4},
		{"sum-float32-of8", ptx.Work{Routine: ptx.Fold, Type: reduce.Float32}, 8, 0},
		{"sum-bfloat16", ptx.Work{Routine: ptx.Fold, Type: reduce.BFloat16}, 2, 0},
		{"sum-bfloat16-skew2", ptx.Work{Routine: ptx.Fold, Type: reduce.BFloat16}, 2, 2},
		{"sum-float8e4m3", ptx.Work{Routine: ptx.Fold, Type: reduce.Float8E4M3}, 2, 0},
		{"max-float32", ptx.Work{Routine: ptx.Fold, Type: reduce.Float32, Op: reduce.Max}, 2, 0},
		{"mean-float32", ptx.Work{Routine: ptx.Mean, Type: reduce.Float32, Divisor: 2}, 2, 0},
		{"mean-bfloat16", ptx.Work{Routine: ptx.Mean, Type: reduce.BFloat16, Divisor: 2}, 2, 0},
	} {
		for _, size := range []int{64 << 10, 1 << 20, 16 << 20, most} {
			b.Run(fmt.Sprintf("%s/%dKiB", c.name, size>>10), func(b *testing.B) {
				r := newKernelRig(b, 1<<20)
				memory := r.app.Alloc((c.sources+1)*size + c.skew)
				s := newSamples(c.work.Type)
				copy(r.host, s.fill(4096/s.size, func(int) uint64 { return s.bias()<<s.fraction + s.Uint64N(1<<s.fraction) }))
				r.copy(memory, r.pinned, 4096)
				for n := 4096; n < c.sources*size; n *= 2 {
					r.copy(memory+uintptr(n), memory, n)
				}
				w := c.work
				w.Bytes = size
				w.To[0] = memory + uintptr(c.sources*size+c.skew)
				for i := range c.sources {
					w.From = append(w.From, ptx.Operand{memory + uintptr(i*size)})
				}
				if w.Select != 0 {
					w.Select = r.pinned + 4096
				}
				b.SetBytes(int64((c.sources + 1) * size))
				r.timeStream(b, func() { r.launch(&w) })
			})
		}
	}
}

// BenchmarkCalls gives the stream's time for each small operation, and the caller's alone.
func BenchmarkCalls(b *testing.B) {
	sum := func(r *kernelRig, word uintptr) func() {
		at := ptx.Operand{r.device}
		w := &ptx.Work{Routine: ptx.Fold, Type: reduce.Float32, Bytes: 4096, To: at, From: []ptx.Operand{at, at}, Select: word}
		return func() { r.launch(w) }
	}
	for _, c := range []struct {
		name string
		bind func(r *kernelRig) func()
	}{
		{"Launch", func(r *kernelRig) func() { return sum(r, 0) }},
		{"Launch-select", func(r *kernelRig) func() { return sum(r, r.pinned) }},
		{"Launch-idle-poison", func(r *kernelRig) func() {
			w := &ptx.Work{Routine: ptx.Poison, Bytes: len(r.host), To: ptx.Operand{r.device}, Select: r.pinned}
			return func() { r.launch(w) }
		}},
		{"Signal", func(r *kernelRig) func() { return func() { r.must(r.Signal(r.s, r.pinned, 1, r.pinned+64, 0)) } }},
		{"Copy-to-host", func(r *kernelRig) func() { return func() { r.copy(r.pinned, r.device, 4096) } }},
		{"Copy-to-device", func(r *kernelRig) func() { return func() { r.copy(r.device, r.pinned, 4096) } }},
		{"Copy-within-device", func(r *kernelRig) func() { return func() { r.copy(r.device, r.device+4096, 4096) } }},
		{"Capturing", func(r *kernelRig) func() {
			return func() {
				_, err := r.Capturing(r.s)
				r.must(err)
			}
		}},
		{"Locate", func(r *kernelRig) func() {
			return func() {
				_, err := r.driver.Locate(r.device, 4096)
				r.must(err)
			}
		}},
		{"Leave-Enter", func(r *kernelRig) func() {
			return func() {
				r.Leave()
				r.must(r.Enter())
			}
		}},
	} {
		b.Run(c.name, func(b *testing.B) {
			r := newKernelRig(b, 1<<20)
			call := c.bind(r)
			b.ReportAllocs()
			r.timeStream(b, call)
			const burst = 100 // too few to fill the stream's queue
			start := time.Now()
			for range burst {
				call()
			}
			b.ReportMetric(float64(time.Since(start))/burst, "caller-ns/op")
			r.wait()
		})
	}
}
