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
	"github.com/weftccl/weft/internal/host/wait"
)

// The method is that of the peers' programs in bench/compare: change both or neither.
const (
	// A warm-up ends with a loop of this share of a timed one. The first is long:
	// the kernel takes tens of milliseconds to spread new processes over the cores.
	firstWarmup, laterWarmup = 1.5, 0.15

	maxCalls = 1 << 24
)

// meter times and checks one series.
type meter struct {
	series
	*Options
	comm *weft.Comm
	gpu  *gpu // nil for host memory

	trial             // of the current size
	patterns [][]byte // of its inputs
	cpu      float64  // seconds a call, in the latest loop
}

func (m *meter) run(ctx context.Context, emit func(Row) error) (err error) {
	counts := m.counts()
	size := slices.Max(counts) * m.blocks(m.ranks) * m.typ.Size()
	if m.gpu, err = m.openGPU(); err != nil {
		return err
	}
	if m.gpu != nil {
		defer func() {
			if err != nil {
				m.comm.Abort(err) // or freeing would wait for the calls that are enqueued
			}
			err = errors.Join(err, m.gpu.free())
		}()
	}
	var buffers [2][]byte
	for i := range buffers {
		switch {
		case i > 0 && m.InPlace:
			buffers[i] = buffers[0]
		case m.gpu != nil:
			if buffers[i], err = m.gpu.newBuffer(size); err != nil {
				return err
			}
		case m.Alloc && size > 0:
			var mapping io.Closer
			if buffers[i], mapping, err = weft.Alloc[byte](m.comm, size); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, mapping.Close()) }()
		default:
			runtime.GC() // reuse the last series' buffers, and collect before the timing, not in it
			buffers[i] = make([]byte, size)
		}
	}
	for _, count := range counts {
		m.trial = m.newTrial(buffers[0], buffers[1], count)
		row, err := m.newRow(ctx, count)
		if err != nil {
			return err
		}
		if err := emit(row); err != nil {
			return err
		}
	}
	return nil
}

// newRow measures the current trial.
func (m *meter) newRow(ctx context.Context, count int) (Row, error) {
	if m.gpu != nil {
		for i := range m.calls {
			m.gpu.adopt(&m.calls[i])
		}
	}
	seconds, wrong, err := m.measure(ctx)
	if m.kind == weft.KindSend {
		seconds /= 2 // one way
	}
	row := m.row(m.comm, count, seconds, wrong)
	row.CPU = m.cpu * 1e6
	if m.gpu != nil && err == nil {
		var enqueue, latency float64
		before := m.comm.Stats().GPUPaths
		enqueue, latency, err = m.timeLoneCalls(ctx)
		row.Device, row.Path = "cuda", m.pathsSince(before)
		row.Enqueue, row.Latency = enqueue*1e6, latency*1e6
	}
	return row, err
}

// counts rounds each size down to whole elements in each block, but not to none.
func (m *meter) counts() (counts []int) {
	if m.kind == weft.KindBarrier {
		return []int{0}
	}
	for _, size := range m.Sizes {
		counts = append(counts, max(int(size)/m.typ.Size()/m.blocks(m.ranks), min(int(size), 1)))
	}
	if m.Distinct {
		return slices.Compact(counts)
	}
	return counts
}

// checkMemory asks the kernel first, since Go cannot survive a refused allocation.
func checkMemory(size human.Size) error {
	probe, err := syscall.Mmap(-1, 0, 2*int(size)+1, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return fmt.Errorf("no room for two buffers of %v (%w): choose a smaller size", size, err)
	}
	return syscall.Munmap(probe)
}

// measure returns the median, over the loops, of the slowest rank's seconds a
// call, and the wrong elements on all ranks.
func (m *meter) measure(ctx context.Context) (seconds float64, wrong int64, err error) {
	// The first call opens connections and faults pages in: discard it. Then
	// double the loop until it is long enough to size the timed loops by.
	warmup := laterWarmup
	if m.round == 0 {
		warmup = firstWarmup
	}
	if err := m.newInputs(); err != nil {
		return 0, 0, err
	}
	if _, _, err := m.time(ctx, 1); err != nil {
		return 0, 0, err
	}
	var elapsed float64
	for calls := 1; ; calls *= 2 {
		if _, elapsed, err = m.time(ctx, calls); err != nil {
			return 0, 0, err
		}
		if elapsed*float64(calls) >= warmup*m.LoopTime.Seconds() || calls >= maxCalls {
			break
		}
	}
	var loops []float64
	for range m.Loops {
		if err := m.newInputs(); err != nil {
			return 0, 0, err
		}
		if seconds, elapsed, err = m.time(ctx, int(min(m.LoopTime.Seconds()/max(elapsed, 1e-9)+1, maxCalls))); err != nil {
			return 0, 0, err
		}
		loops = append(loops, seconds)
		count, err := m.check(ctx)
		if err != nil {
			return 0, 0, err
		}
		wrong += count
	}
	// A broken reduction must not hide itself, so this rank's own count stands too.
	all := []int64{wrong}
	err = weft.AllReduce(ctx, m.comm, all, all, weft.Sum)
	return Median(loops), max(all[0], wrong), err
}

// check counts this rank's wrong elements after a loop.
func (m *meter) check(ctx context.Context) (wrong int64, err error) {
	if m.InPlace { // the loop has fed on its own results
		if err := m.writeInputs(); err != nil {
			return 0, err
		}
		if err := m.repeat(ctx, 1); err != nil {
			return 0, err
		}
	}
	if m.gpu != nil {
		err = m.gpu.move(m.outputs, false)
	}
	for _, s := range m.outputs {
		wrong += m.wrong(s)
	}
	return wrong, err
}

func (m *meter) newInputs() error {
	m.round++
	m.patterns = m.patterns[:0]
	for _, s := range m.inputs {
		m.patterns = append(m.patterns, m.pattern(s))
	}
	return m.writeInputs()
}

func (m *meter) writeInputs() error {
	for i, s := range m.inputs {
		fill(s.data, m.patterns[i])
	}
	if m.gpu != nil {
		return m.gpu.move(m.inputs, true)
	}
	return nil
}

// repeat is all that is timed.
func (m *meter) repeat(ctx context.Context, times int) error {
	if err := m.enqueue(ctx, times); err != nil {
		return err
	}
	return m.finish()
}

func (m *meter) enqueue(ctx context.Context, times int) error {
	for range times {
		for i := range m.calls {
			if err := m.comm.Do(ctx, &m.calls[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// time returns the slowest rank's mean seconds a call, the same on all ranks:
// in the call alone, and with any rewriting of inputs.
func (m *meter) time(ctx context.Context, calls int) (seconds, elapsed float64, err error) {
	rewrite := m.Rewrite || m.Alloc
	batch := calls
	if rewrite {
		batch = 1
	}
	var inCall time.Duration
	begin, used := time.Now(), wait.Used()
	for range calls / batch {
		if rewrite {
			if err := m.writeInputs(); err != nil {
				return 0, 0, err
			}
		}
		if err := m.comm.Barrier(ctx); err != nil {
			return 0, 0, err
		}
		start := time.Now()
		if err := m.repeat(ctx, batch); err != nil {
			return 0, 0, err
		}
		inCall += time.Since(start)
	}
	slowest := []float64{inCall.Seconds(), inCall.Seconds(), (wait.Used().CPU - used.CPU).Seconds()}
	if rewrite {
		slowest[1] = time.Since(begin).Seconds()
	}
	err = weft.AllReduce(ctx, m.comm, slowest, slowest, weft.Max)
	m.cpu = slowest[2] / float64(calls)
	return slowest[0] / float64(calls), slowest[1] / float64(calls), err
}

// Median returns the middle value, or the mean of the middle two.
func Median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}
