package exec

import (
	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/sched"
)

// launcher enqueues the GPU's part of a relayed task. It takes the program through the tiles
// as the executor will, and so finds the same steps.
type launcher struct {
	stream  *device.Stream
	staging *device.Staging // nil unless the task shares

	*program
	task    *task
	call    Call // as its caller made it
	buffers [2]buffer
	bytes   int
	pending bool

	work    ptx.Work
	from    [ptx.MaxSources]ptx.Operand
	weights [1]float64
}

func (l *launcher) enqueue() {
	l.bytes = l.call.bytes()
	tiles := (l.bytes + l.Tile - 1) / l.Tile
	g := geometry{block: l.task.stride, tile: l.Tile, mean: l.call.op() == reduce.Avg}
	if tiles > 1 {
		l.resolve(&l.full, g)
	}
	g.tile = l.bytes - (tiles-1)*l.Tile
	l.resolve(&l.last, g)

	l.pending = false
	for i := range tiles + l.Frames - 1 {
		if i < tiles {
			l.copyTile(i, false)
		}
		for _, s := range l.stages {
			if tile := i - s.lag; tile == tiles-1 {
				l.perform(tile, l.last.ops, s)
			} else if tile >= 0 && tile < tiles {
				l.perform(tile, l.full.ops, s)
			}
		}
		if oldest := i - l.Frames + 1; oldest >= 0 {
			l.copyTile(oldest, true)
			if l.pending && l.freesStaging() {
				l.endStep()
			}
		}
	}
	l.poison()
	l.endStep()
}

func (l *launcher) endStep() {
	sem := l.task.sem
	sem.Last++
	l.stream.Done(sem, sem.Last)
	l.stream.Await(sem, sem.Last)
	l.pending = false
}

// copyTile copies a tile's input to its frame, or its output back, where the task has frames.
func (l *launcher) copyTile(tile int, out bool) {
	frames, bytes := &l.task.frames, min(l.Tile, l.bytes-tile*l.Tile)
	l.pending = l.pending || l.task.framed()
	for _, b := range l.buffers {
		if !frames.has(b.space) {
			continue
		}
		own, callers := frames.at(b.space, tile%l.Frames).Address, uintptr(*b.at)+uintptr(tile*l.Tile)
		switch {
		case *b.at == nil || b.out != out:
		case out:
			l.stream.Copy(callers, l.bytes, own, l.task.stride, bytes, b.rows)
		case !l.call.Scaled:
			l.stream.Copy(own, l.task.stride, callers, l.bytes, bytes, b.rows)
		default:
			for row := range b.rows {
				l.from[0], l.weights[0] = both(callers+uintptr(row*l.bytes)), l.call.Scale
				l.launch(ptx.Work{Routine: ptx.Scale, Bytes: bytes, To: both(own + uintptr(row*l.task.stride)), From: l.from[:1], Weights: l.weights[:]})
			}
		}
	}
}

func (l *launcher) perform(tile int, ops []op, s stage) {
	for i := s.first; i < s.end; i++ {
		switch step, o := &l.Steps[i], &ops[i]; {
		case publishes(step) && l.pending:
			l.endStep()
		case computes(step) && o.bytes > 0:
			l.compute(tile, step, o)
			l.pending = true
		}
	}
}

func (l *launcher) compute(tile int, s *sched.Step, o *op) {
	to, out := s.To, s.Out
	if to.Space == sched.None {
		to, out = out, to // as in the op
	}
	w := ptx.Work{Routine: ptx.Fold, Bytes: o.bytes, To: l.operand(tile, to, o.to), Out: l.operand(tile, out, o.out), From: l.from[:len(o.from)]}
	for i, from := range o.from {
		w.From[i] = l.operand(tile, s.From[i], from)
	}
	switch {
	case s.Action == sched.Copy && w.Out[0] == 0 && l.onGPUs && !l.staging.Peers():
		// A copy engine leaves the GPU to others while PCIe is the limit.
		l.stream.Copy(w.To[0], o.bytes, w.From[0][0], o.bytes, o.bytes, 1)
		return
	case s.Action == sched.Copy:
		w.Routine = ptx.Copy
	case o.weights != nil:
		w.Routine = ptx.Mean
		w.Weights, w.Divisor = o.weights, o.divisor
	}
	// Once the stream is released it must not write what a peer may send to another host, which could not tell.
	if l.task.shares {
		w.Select = l.task.sem.Version()
	}
	l.launch(w)
}

func both(address uintptr) ptx.Operand { return ptx.Operand{address, address} }

func (l *launcher) operand(tile int, r sched.Ref, o operand) ptx.Operand {
	switch space := r.Space; {
	case space == sched.None:
		return ptx.Operand{}
	case space == sched.Staging:
		return l.staging.Operand(tile, o.offset, l.home(r))
	case l.task.frames.has(space):
		return both(l.task.frames.at(space, tile%l.Frames).Address + uintptr(o.offset))
	case space == sched.Src:
		return both(uintptr(l.call.Src) + uintptr(tile*l.Tile+o.offset))
	}
	return both(uintptr(l.call.Dst) + uintptr(tile*l.Tile+o.offset))
}

func (l *launcher) home(r sched.Ref) int {
	switch {
	case l.onGPUs:
		return int(r.Owner)
	case l.task.homed:
		return int(l.homes[r.Index])
	}
	return -1
}

// poison spoils the output if the stream has been released, or a peer's has.
func (l *launcher) poison() {
	dst := l.buffers[1]
	if *dst.at == nil || !dst.out {
		return
	}
	w := ptx.Work{Routine: ptx.Poison, Bytes: dst.rows * l.bytes, To: both(uintptr(*dst.at)), Select: l.task.sem.Version()}
	if l.staging != nil {
		w.Select = l.staging.FailedAt()
	}
	l.launch(w)
}

func (l *launcher) launch(w ptx.Work) {
	l.work = w
	l.work.Type, l.work.Op = l.call.elem(), l.call.op()
	l.stream.Launch(&l.work)
}
