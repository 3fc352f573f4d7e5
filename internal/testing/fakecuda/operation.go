package fakecuda

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
)

type kind uint8

const (
	record kind = iota
	follow
	transfer
	signal
	launch
)

// operation is one piece of a stream's work. It is a value, so that enqueueing allocates nothing.
type operation struct {
	kind kind

	event   cuda.Event
	follows position
	graph   []operation // what runs next

	dst, src             uintptr // a signal stores to dst, and awaits src
	dstStride, srcStride int
	bytes, rows          int
	value, until         uint32

	work     ptx.Work // without its slices
	from     [ptx.MaxSources]ptx.Operand
	weights  [ptx.MaxSources]float64
	sources  int
	weighted bool
}

func (g *gpu) submit(h cuda.Stream, op *operation, counter *int) error {
	s, err := g.stream(h)
	if err != nil {
		return err
	}
	*counter += count(g.counted)
	return g.d.enqueue(s, op)
}

func (g *gpu) Copy(h cuda.Stream, dst uintptr, dstStride int, src uintptr, srcStride, bytes, rows int) error {
	d := g.lock()
	defer d.unlock()
	if bytes == 0 || rows == 0 {
		return nil
	}
	_, to, dstErr := d.resolve(dst, (rows-1)*dstStride+bytes)
	_, from, srcErr := d.resolve(src, (rows-1)*srcStride+bytes)
	if err := cmp.Or(dstErr, srcErr); err != nil {
		return d.fault(fmt.Errorf("a copy: %w", err))
	}
	if to.owner == host && from.owner == host {
		return d.fault(errors.New("a copy from host memory to host memory, for which the driver makes the caller wait"))
	}
	if rows == 1 && dst != src && dst < src+uintptr(bytes) && src < dst+uintptr(bytes) {
		return d.fault(errors.New("a copy between ranges that overlap"))
	}
	op := operation{kind: transfer, dst: dst, dstStride: dstStride, src: src, srcStride: srcStride, bytes: bytes, rows: rows}
	return g.submit(h, &op, &d.usage.Copies)
}

func (g *gpu) Signal(h cuda.Stream, store uintptr, value uint32, await uintptr, until uint32) error {
	d := g.lock()
	defer d.unlock()
	for _, address := range [...]uintptr{store, await} {
		if _, err := d.word(g.ordinal, address); err != nil {
			return d.fault(fmt.Errorf("a signal: %w", err))
		}
	}
	return g.submit(h, &operation{kind: signal, dst: store, value: value, src: await, until: until}, &d.usage.Signals)
}

func (g *gpu) Launch(h cuda.Stream, w *ptx.Work) error {
	d := g.lock()
	defer d.unlock()
	if w.Bytes == 0 {
		return nil
	}
	if err := checkWork(w); err != nil {
		return d.fault(fmt.Errorf("a launch: %w", err))
	}
	op := operation{kind: launch, sources: len(w.From), weighted: len(w.Weights) > 0}
	op.work = ptx.Work{Routine: w.Routine, Type: w.Type, Op: w.Op, Bytes: w.Bytes, To: w.To, Out: w.Out, Divisor: w.Divisor, Select: w.Select}
	copy(op.from[:], w.From)
	copy(op.weights[:], w.Weights)
	return g.submit(h, &op, &d.usage.Launches)
}

func checkWork(w *ptx.Work) error {
	switch {
	case w.Routine == ptx.Poison:
	case len(w.From) == 0 || len(w.From) > ptx.MaxSources:
		return fmt.Errorf("%d sources", len(w.From))
	case w.Routine == ptx.Copy, w.Routine == ptx.Listed:
	case w.Routine == ptx.Fold && reduce.For(w.Type, w.Op) == nil, w.Routine != ptx.Fold && !w.Type.IsFloat():
		return fmt.Errorf("no kernel for %v and %v", w.Type, w.Op)
	case w.Bytes%w.Type.Size() != 0:
		return fmt.Errorf("%d bytes are not whole elements", w.Bytes)
	case w.Routine == ptx.Scale && len(w.Weights) == 0, w.Routine == ptx.Mean && len(w.Weights) > 0 && len(w.Weights) < len(w.From):
		return errors.New("too few weights")
	case misaligned(w):
		return fmt.Errorf("an operand is not aligned for %v", w.Type)
	}
	return nil
}

func misaligned(w *ptx.Work) bool {
	bits := w.To[0] | w.To[1] | w.Out[0] | w.Out[1]
	for _, from := range w.From {
		bits |= from[0] | from[1]
	}
	size := w.Type.Size()
	if w.Type == reduce.Complex64 || w.Type == reduce.Complex128 {
		size /= 2
	}
	return bits%uintptr(size) != 0
}
