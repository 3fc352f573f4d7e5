package exec

import (
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/host/workers"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

const (
	// shareFrom is the length from which a sum or a copy is offered to workers.
	shareFrom = 256 << 10

	// minChunk is the least that is worth handing to a worker which has no message to carry.
	minChunk = 64 << 10
)

// Workers is the transport.Sharer of a job that has one region, and so no lanes.
type Workers struct {
	Pool    *workers.Pool
	Threads int // with the caller's
}

// HasWorkers implements transport.Sharer.
func (w *Workers) HasWorkers() bool { return w.Threads > 1 }

// Share implements transport.Sharer. The caller has no connection to drive, so the last chunk is its own.
func (w *Workers) Share(work transport.Work, bytes int) {
	chunks := min(w.Threads, bytes/minChunk)
	w.Pool.Share(work, bytes, chunks, chunks-1)
}

// sharer returns the workers for a program: the rank's own in one region, or else those that carry its messages.
func (x *Executor) sharer(p *program) transport.Sharer {
	if x.planner.OneRegion() && x.Workers.HasWorkers() {
		return &x.Workers
	}
	for _, l := range p.links {
		if l == nil {
			continue
		}
		if s, ok := l.Conn.(transport.Sharer); ok && s.HasWorkers() {
			return s
		}
	}
	return nil
}

// workerOp is a sum or a copy as a transport.Work. Every element is computed as it would be
// by one goroutine, so no result depends on the number of workers.
type workerOp struct {
	op       *op
	frame    *frame
	kernel   *reduce.Kernel
	pointers [transport.MaxWorkers][]unsafe.Pointer // the operands of each chunk
}

func (x *Executor) share(f *frame, o *op) {
	s := &x.workerOp
	s.op, s.frame = o, f
	s.kernel = x.current.kernel
	x.current.sharer.Share(s, o.bytes)
}

func (s *workerOp) Do(chunk, from, to int) {
	o := s.op
	operands := slices.Grow(s.pointers[chunk][:0], len(o.from))
	for _, operand := range o.from {
		operands = append(operands, s.at(operand, from))
	}
	switch first, second := s.at(o.to, from), s.at(o.out, from); {
	case o.weights != nil:
		s.kernel.Mean(first, second, operands, o.weights, o.divisor, to-from, o.stream)
	case o.shared == opCopyOnce:
		reduce.CopyOnce(first, operands[0], to-from)
	case o.shared == opSpread:
		s.kernel.Spread(first, second, operands[0], operands[1], to-from)
	case len(operands) == 1:
		reduce.CopyTee(first, second, operands[0], to-from, o.stream)
	default:
		s.kernel.Fold(first, second, operands, to-from, o.stream)
	}
	clear(operands)
	s.pointers[chunk] = operands
}

func (s *workerOp) at(o operand, offset int) unsafe.Pointer {
	if o.base == int(sched.None) {
		return nil
	}
	return unsafe.Add(s.frame.at(o), offset)
}
