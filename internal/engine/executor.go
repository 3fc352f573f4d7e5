package engine

import (
	"context"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/board"
	"github.com/weftccl/weft/internal/reduce"
	"github.com/weftccl/weft/internal/sched"
)

// streamFrom is the output, over all the ranks of a board, from which results
// are written past the cache: so much would not stay there anyway.
const streamFrom = 8 << 20

// executor runs the collectives of one communicator.
type executor struct {
	driver
	seat  int
	seats []int // the ranks on the board

	programs map[programKey]*program

	// The current call, kept for the next if that repeats it.
	prepared bool
	inPlace  bool
	current  *program
	kernel   *reduce.Kernel
	mean     bool
	stream   bool
	mappable bool
	bytes    int // in one segment
	tiles    int

	frames    []frame
	transfers []transfer
	scratch   []byte
	operands  []unsafe.Pointer
	weights   []float64

	mapped mappedBuffers
	swaps  []swap
}

// frame is the memory of one open tile.
type frame struct {
	base   [sched.Spaces]unsafe.Pointer
	stride [sched.Spaces]int // between segments or blocks

	offset, length int // of the tile in its segment
	part           int

	turn      board.Turn
	transfers []transfer
}

// collective runs one call.
func (x *executor) collective(ctx context.Context, call *Call) error {
	x.ctx, x.call = ctx, call.Signature
	if err := x.interrupted(); err != nil {
		return err
	}
	var err error
	if x.comm.node.trace == nil {
		err = x.dispatch(call)
	} else {
		err = x.traced(call, x.dispatch)
	}
	if err != nil {
		x.quiesce()
	}
	return err
}

func (x *executor) dispatch(call *Call) error {
	repeated := x.comm.journal.record(call.Signature)
	if !repeated || !x.prepared || call.InPlace != x.inPlace {
		x.prepared = false
		if call.Kind == AllToAllV {
			return x.allToAllV(call)
		}
		if err := x.prepare(call); err != nil {
			return err
		}
	}
	if x.mappable {
		if ran, err := x.runMapped(call); ran || err != nil {
			return err
		}
	}
	return x.run(call)
}

func (x *executor) prepare(call *Call) error {
	p, err := x.program(call)
	if err != nil {
		return err
	}
	c, bytes := x.comm, call.bytes()
	x.load(p, bytes)
	outputs, _ := p.Collective.Segments(c.size)
	x.kernel, x.mean = reduce.For(call.Type, call.Op), call.Op == reduce.Avg
	// In place, the lines of a reduction's output are in the cache already.
	x.stream = bytes*outputs*max(1, len(x.seats)) >= streamFrom && !(call.InPlace && p.Collective != sched.AllGather)
	x.mappable = p.Collective == sched.AllReduce && p.Board && c.layout.OneBoard() && bytes >= mapFrom
	x.prepared, x.inPlace = true, call.InPlace
	return nil
}

// run takes the current program through its beats. In beat b it begins tile b,
// runs each step on the tile that the step's lag names, and ends the oldest.
func (x *executor) run(call *Call) error {
	p := x.current
	for beat, newest := 0, 0; beat < x.tiles+p.Frames-1; beat++ {
		if beat < x.tiles {
			if err := x.begin(&x.frames[newest], beat, call); err != nil {
				return err
			}
		}
		for i := range p.Steps {
			s := &p.Steps[i]
			if tile := beat - int(s.Lag); uint(tile) >= uint(x.tiles) {
				continue
			}
			at := newest - int(s.Lag)
			if at < 0 {
				at += p.Frames
			}
			if err := x.step(&x.frames[at], s, i); err != nil {
				return err
			}
		}
		if newest++; newest == p.Frames {
			newest = 0
		}
		if beat >= p.Frames-1 {
			x.end(&x.frames[newest])
		}
	}
	if p.Requests > 0 {
		return x.release()
	}
	return nil
}

func (x *executor) begin(f *frame, tile int, call *Call) error {
	p := x.current
	if tile > 0 {
		if err := x.interrupted(); err != nil {
			return err
		}
	}
	f.offset = tile * p.Tile
	if length := min(p.Tile, x.bytes-f.offset); length != f.length {
		f.length, f.part = length, partBytes(length, p.Parts)
		f.stride[sched.Scratch], f.stride[sched.Note], f.stride[sched.Bank] = f.part, f.part, alignPart(f.part)
	}
	f.base[sched.Src], f.base[sched.Dst] = call.Src, call.Dst
	if !p.onBoard {
		return nil
	}
	err := x.beginTurn(&f.turn, p.Lockstep, !p.Small)
	f.base[sched.Note], f.base[sched.Bank] = unsafe.Add(f.turn.Notes, board.NoteHeader), f.turn.Bank
	return err
}

func (x *executor) end(f *frame) {
	f.base[sched.Src], f.base[sched.Dst] = nil, nil
	if x.current.onBoard {
		x.board.End(&f.turn, x.current.Lockstep)
	}
}

// release waits for the sends that outlived their tiles, and lets go of the
// caller's buffers.
func (x *executor) release() error {
	if err := x.finishAll(); err != nil {
		return err
	}
	for i := range min(x.tiles, x.current.Frames) * x.current.Requests {
		x.transfers[i].Buf = nil
	}
	return nil
}

func (x *executor) step(f *frame, s *sched.Step, index int) error {
	switch s.Action {
	case sched.Post:
		x.board.Post(&f.turn, s.Slot, x.comm.journal.tag)
	case sched.Wait:
		return x.awaitFlag(&f.turn, int(s.Peer), s.Slot)
	case sched.Copy, sched.Combine:
		x.compute(f, s)
	case sched.Send, sched.Recv:
		return x.post(f, s, x.current.links[index])
	case sched.Await:
		t := &f.transfers[s.Slot]
		if err := x.finish(t); err != nil {
			return err
		}
		if t.receive && (t.Tag != x.comm.journal.tag || t.N != len(t.Buf)) {
			return x.comm.mismatch(int(s.Peer))
		}
	}
	return nil
}

// extent returns where in its tile a step's data starts, and its length.
func (f *frame) extent(s *sched.Step) (start, bytes int) {
	start = int(s.Lo) * f.part
	return start, min(int(s.Hi)*f.part, f.length) - start
}

// address locates an operand, which must not be empty.
func (x *executor) address(f *frame, r *sched.Ref, start int) unsafe.Pointer {
	offset := int(r.Index) * f.stride[r.Space]
	switch {
	case r.Space == sched.None:
		return nil
	case r.Space <= sched.Dst:
		offset += f.offset + start
	case r.Space == sched.Note:
		offset += int(r.Owner) * x.board.NoteStride
	case r.Space.Segmented():
		return unsafe.Add(x.mapped.of(r), f.offset+start)
	}
	return unsafe.Add(f.base[r.Space], offset)
}

func (x *executor) post(f *frame, s *sched.Step, l *link) error {
	t := &f.transfers[s.Slot]
	if t.listed {
		// A send of an earlier tile.
		if err := x.finish(t); err != nil {
			return err
		}
	}
	ref := &s.To
	if s.Action == sched.Send {
		ref = &s.From[0]
	}
	var buf []byte
	if start, bytes := f.extent(s); bytes > 0 {
		buf = unsafe.Slice((*byte)(x.address(f, ref, start)), bytes+int(s.Extra)*f.part)
	}
	if s.Action == sched.Send {
		x.send(t, l, buf, x.comm.journal.tag)
	} else {
		x.recv(t, l, buf)
	}
	return nil
}

func (x *executor) compute(f *frame, s *sched.Step) {
	start, bytes := f.extent(s)
	if bytes <= 0 {
		return
	}
	to, out, stream := x.address(f, &s.To, start), x.address(f, &s.Out, start), x.stream
	first := x.address(f, &s.From[0], start)
	if to == nil {
		to, out = out, nil
	} else if out == nil {
		stream = false
	}

	switch {
	case s.Action == sched.Copy && out != nil:
		reduce.CopyTee(to, out, first, bytes, stream)
	case s.Action == sched.Copy && stream:
		reduce.CopyStream(to, first, bytes)
	case s.Action == sched.Copy:
		copy(unsafe.Slice((*byte)(to), bytes), unsafe.Slice((*byte)(first), bytes))
	case len(s.From) == 2 && !x.mean && out != nil:
		x.kernel.Tee(to, out, first, x.address(f, &s.From[1], start), bytes, stream)
	case len(s.From) == 2 && !x.mean && !stream:
		x.kernel.Pair(to, first, x.address(f, &s.From[1], start), bytes)
	default:
		operands := x.operands[:len(s.From)]
		for i := range operands {
			operands[i] = x.address(f, &s.From[i], start)
		}
		if x.mean {
			weights, divisor := x.weigh(s.From)
			x.kernel.Mean(to, out, operands, weights, divisor, bytes)
		} else {
			x.kernel.Fold(to, out, operands, bytes, stream)
		}
		clear(operands)
	}
}

// weigh scales the operands of an average. A partial sum is kept divided by a
// power of two near its number of ranks, which is exact and cannot overflow.
// The last step divides by the number itself.
func (x *executor) weigh(from []sched.Ref) (weights []float64, divisor float64) {
	scale := func(ranks int32) float64 { return float64(uint64(1) << bits.Len32(uint32(ranks-1))) }
	var total int32
	weights = x.weights[:len(from)]
	for i, r := range from {
		weights[i] = scale(r.Weight)
		total += r.Weight
	}
	if int(total) == x.comm.size {
		return weights, float64(total)
	}
	return weights, scale(total)
}

// beginTurn takes the next turn on the board, once its memory is free.
func (x *executor) beginTurn(t *board.Turn, lockstep, bank bool) error {
	after := x.board.Begin(t, lockstep, bank)
	if after == 0 {
		return nil
	}
	for seat := range x.seats {
		if err := x.awaitWord(x.board.Finished(seat), after, seat); err != nil {
			return err
		}
	}
	x.board.AllFinished(after)
	return nil
}

// awaitFlag waits for a seat to post, and checks that it is in the same call.
func (x *executor) awaitFlag(t *board.Turn, seat int, phase int32) error {
	note := x.board.Note(t, seat)
	if err := x.awaitWord(&note.Flag, t.Level(phase), seat); err != nil {
		return err
	}
	if note.Tag != x.comm.journal.tag {
		return x.comm.mismatch(x.seats[seat])
	}
	return nil
}

func (x *executor) awaitWord(word *atomic.Uint64, level uint64, seat int) error {
	for range x.comm.flagSpins {
		if word.Load() >= level {
			return nil
		}
	}
	return x.wait(&goal{word: word, level: level, seat: seat, peer: x.seats[seat]})
}
