package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
)

// The method is that of the peers' programs in bench/compare: change both or neither.
const (
	// A warm-up ends with a loop of this share of a timed one. The first is long:
	// the kernel takes tens of milliseconds to spread new processes over the cores.
	firstWarmup, laterWarmup = 1.5, 0.15

	maxCalls = 1 << 24
)

// run measures a series.
func (cd codec[T]) run(ctx context.Context, c *weft.Comm, o *Options, s series, emit func(Row) error) (err error) {
	counts, blocks := s.counts(o, c.Size()), s.blocks(c.Size())
	var buffers [2][]T
	for i := range buffers {
		if i > 0 && o.InPlace {
			buffers[i] = buffers[0]
			continue
		}
		var mapping io.Closer
		if buffers[i], mapping, err = newBuffer[T](c, slices.Max(counts)*blocks, o.Alloc); err != nil {
			return err
		}
		if mapping != nil {
			defer func() { err = errors.Join(err, mapping.Close()) }()
		}
	}
	m := meter[T]{codec: cd, c: c, o: o, numbers: numbers{ranks: c.Size(), op: s.op.name, precision: s.elem.precision}}
	for _, count := range counts {
		m.trial = call[T]{c, buffers[0][:count*blocks], buffers[1][:count*blocks], count, o.Root, s.op.op, o.InPlace}.trial(ctx, s.name)
		seconds, wrong, err := m.measure(ctx)
		if err != nil {
			return err
		}
		if s.name == "pingpong" {
			seconds /= 2 // one way
		}
		if err := emit(s.row(c, count, seconds, wrong)); err != nil {
			return err
		}
	}
	return nil
}

// counts rounds each size down to whole elements in each block, but not to none.
func (s series) counts(o *Options, ranks int) []int {
	if s.name == "barrier" {
		return []int{0}
	}
	var counts []int
	for _, size := range o.Sizes {
		counts = append(counts, max(int(size)/s.elem.size/s.blocks(ranks), min(int(size), 1)))
	}
	if o.Distinct {
		return slices.Compact(counts)
	}
	return counts
}

func newBuffer[T weft.Elem](c *weft.Comm, n int, shared bool) ([]T, io.Closer, error) {
	if shared && n > 0 {
		return weft.Alloc[T](c, n)
	}
	runtime.GC() // reuse the last series' buffers, and collect before the timing, not in it
	return make([]T, n), nil, nil
}

// checkMemory asks the kernel first, since Go cannot survive a refused allocation.
func checkMemory(size human.Size) error {
	probe, err := syscall.Mmap(-1, 0, 2*int(size)+1, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return fmt.Errorf("no room for two buffers of %v (%w): choose a smaller size", size, err)
	}
	return syscall.Munmap(probe)
}

// meter times and checks trials.
type meter[T weft.Elem] struct {
	codec[T]
	trial[T]
	c        *weft.Comm
	o        *Options
	numbers  numbers
	patterns [][]T // of the inputs
}

// measure returns the median, over the loops, of the slowest rank's seconds a
// call, and the wrong elements on all ranks.
func (m *meter[T]) measure(ctx context.Context) (seconds float64, wrong int64, err error) {
	// The first call opens connections and faults pages in: discard it. Then
	// double the loop until it is long enough to size the timed loops by.
	warmup := laterWarmup
	if m.numbers.round == 0 {
		warmup = firstWarmup
	}
	m.newInputs()
	var t timing
	if _, err := m.time(ctx, 1); err != nil {
		return 0, 0, err
	}
	for calls := 1; ; calls *= 2 {
		if t, err = m.time(ctx, calls); err != nil {
			return 0, 0, err
		}
		if t.elapsed*float64(calls) >= warmup*m.o.LoopTime.Seconds() || calls >= maxCalls {
			break
		}
	}
	var loops []float64
	wrongs := make([]int64, 1)
	for range m.o.Loops {
		m.newInputs()
		if t, err = m.time(ctx, int(min(m.o.LoopTime.Seconds()/max(t.elapsed, 1e-9)+1, maxCalls))); err != nil {
			return 0, 0, err
		}
		loops = append(loops, t.inCall)
		if m.o.InPlace { // the loop has fed on its own results
			m.writeInputs()
			if err := m.repeat(1); err != nil {
				return 0, 0, err
			}
		}
		for _, s := range m.outputs {
			wrongs[0] += m.wrong(m.numbers, s)
		}
	}
	// A broken reduction must not hide itself, so this rank's own count stands too.
	mine := wrongs[0]
	err = weft.AllReduce(ctx, m.c, wrongs, wrongs, weft.Sum)
	return Median(loops), max(wrongs[0], mine), err
}

func (m *meter[T]) newInputs() {
	m.numbers.round++
	m.patterns = m.patterns[:0]
	for _, s := range m.inputs {
		m.patterns = append(m.patterns, m.pattern(m.numbers, s))
	}
	m.writeInputs()
}

func (m *meter[T]) writeInputs() {
	for i, s := range m.inputs {
		fill(s.data, m.patterns[i])
	}
}

// timing is the slowest rank's mean seconds a call, the same on all ranks.
// elapsed includes any rewriting of inputs.
type timing struct{ inCall, elapsed float64 }

func (m *meter[T]) time(ctx context.Context, calls int) (timing, error) {
	batches, batch, rewrite := 1, calls, m.o.Rewrite || m.o.Alloc
	if rewrite {
		batches, batch = calls, 1
	}
	var inCall time.Duration
	begin := time.Now()
	for range batches {
		if rewrite {
			m.writeInputs()
		}
		if err := m.c.Barrier(ctx); err != nil {
			return timing{}, err
		}
		start := time.Now()
		if err := m.repeat(batch); err != nil {
			return timing{}, err
		}
		inCall += time.Since(start)
	}
	slowest := []float64{inCall.Seconds(), inCall.Seconds()}
	if rewrite {
		slowest[1] = time.Since(begin).Seconds()
	}
	err := weft.AllReduce(ctx, m.c, slowest, slowest, weft.Max)
	return timing{slowest[0] / float64(calls), slowest[1] / float64(calls)}, err
}

// Median returns the middle value, or the mean of the middle two.
func Median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}
