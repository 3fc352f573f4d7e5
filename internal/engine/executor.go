package engine

import (
	"context"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/host/cacheline"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// streamFrom is the output, over all the ranks of a board, from which results
// are written past the cache: so much would not stay there anyway.
const streamFrom = 16 << 20

// executor runs the collectives of one communicator.
type executor struct {
	driver
	seat  int
	seats []int // the ranks on the board
	mates []int // the seats that are known to share this rank's processor

	programs map[programKey]*program

	// The current call, kept for the next if that repeats it.
	prepared bool
	inPlace  bool
	current  *program
	kernel   *reduce.Kernel
	mean     bool
	stream   bool
	mappable bool
	claims   bool
	brief    bool // it is one tile, in the notes
	bytes    int  // in one segment
	tiles    int

	frames    []frame
	transfers []transfer
	scratch   []byte
	pointers  []unsafe.Pointer // the operands of one op

	mapped *program
	swaps  []swap
}

// frame is the memory of one open tile.
type frame struct {
	bases     []unsafe.Pointer
	ops       []op
	turn      hostshm.Epoch
	transfers []transfer
}

func (f *frame) at(o operand) unsafe.Pointer { return unsafe.Add(f.bases[o.base], o.offset) }

// buffer returns a message's memory.
func (f *frame) buffer(o operand, bytes int) []byte {
	if bytes == 0 {
		return nil // its address may lie past the end of the caller's slice
	}
	return unsafe.Slice((*byte)(f.at(o)), bytes)
}

// collective runs one call.
func (x *executor) collective(ctx context.Context, call *Call) error {
	x.ctx, x.call = ctx, call.Signature
	if err := x.interrupted(); err != nil {
		return err
	}
	var err error
	switch {
	case x.comm.node.trace != nil:
		err = x.traced(call, x.dispatch)
	case x.brief && call.Signature == x.comm.journal.last && call.InPlace == x.inPlace:
		x.comm.journal.repeat()
		err = x.runBrief(call)
	default:
		err = x.dispatch(call)
	}
	if err != nil {
		x.quiesce()
	}
	return err
}

func (x *executor) dispatch(call *Call) error {
	repeated := x.comm.journal.record(call.Signature)
	if !repeated || !x.prepared || call.InPlace != x.inPlace {
		x.prepared, x.brief = false, false
		if call.kind() == AllToAllV {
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
	outputs, _ := p.Collective.Segments(c.size)
	x.kernel, x.mean = reduce.For(call.elem(), call.op()), call.op() == reduce.Avg
	// In place, the lines of a reduction's output are in the cache already.
	x.stream = bytes*outputs*max(1, len(x.seats)) >= streamFrom && (!call.InPlace || p.Collective == sched.AllGather)
	x.mappable = p.Collective == sched.AllReduce && p.Shared && c.layout.OneRegion() && bytes >= mapFrom
	x.load(p, bytes)
	x.prepared, x.inPlace = true, call.InPlace
	x.claims = p.Inline && (!p.Lockstep || !c.crowded)
	x.brief = p.onBoard && p.Inline && p.Requests == 0
	return nil
}

// run takes the current program through every tile.
func (x *executor) run(call *Call) error {
	p := x.current
	count(p.calls)
	if p.Frames > 1 {
		return x.runPipelined(call)
	}
	f := &x.frames[0]
	for tile := range x.tiles {
		if err := x.begin(f, tile, call); err != nil {
			return err
		}
		if err := x.perform(f, f.ops); err != nil {
			return err
		}
		x.end(f)
	}
	if p.Requests > 0 {
		return x.release()
	}
	return nil
}

// runBrief is run for a repeated call that fits in the notes, where the tile
// bookkeeping would take as long as the exchange.
func (x *executor) runBrief(call *Call) error {
	p, f := x.current, &x.frames[0]
	count(p.calls)
	if after := x.board.Begin(&f.turn, p.Lockstep, false); after != 0 {
		if err := x.awaitFinished(after); err != nil {
			return err
		}
	}
	bases := (*[sched.Spaces]unsafe.Pointer)(f.bases)
	bases[sched.Src], bases[sched.Dst], bases[sched.Slot] = call.Src, call.Dst, unsafe.Add(f.turn.Slots, hostshm.SlotHeader)
	err := x.perform(f, p.last.ops)
	bases[sched.Src], bases[sched.Dst] = nil, nil
	if err == nil {
		x.board.End(&f.turn, p.Lockstep)
	}
	return err
}

// runPipelined keeps several tiles open. In beat b it begins tile b, performs
// each op on the tile that the op's lag names, and ends the oldest tile.
func (x *executor) runPipelined(call *Call) error {
	p := x.current
	for beat := range x.tiles + p.Frames - 1 {
		if beat < x.tiles {
			if err := x.begin(&x.frames[beat%p.Frames], beat, call); err != nil {
				return err
			}
		}
		for i := range p.Steps {
			if tile := beat - int(p.Steps[i].Lag); tile >= 0 && tile < x.tiles {
				f := &x.frames[tile%p.Frames]
				if err := x.perform(f, f.ops[i:i+1]); err != nil {
					return err
				}
			}
		}
		if oldest := beat - p.Frames + 1; oldest >= 0 {
			x.end(&x.frames[oldest%p.Frames])
		}
	}
	return x.release()
}

func (x *executor) begin(f *frame, tile int, call *Call) error {
	p := x.current
	f.ops, f.bases[sched.Src], f.bases[sched.Dst] = p.last.ops, call.Src, call.Dst
	if x.tiles > 1 {
		if err := x.interrupted(); err != nil {
			return err
		}
		x.advance(f, tile)
	}
	if !p.onBoard {
		return nil
	}
	if after := x.board.Begin(&f.turn, p.Lockstep, !p.Inline); after != 0 {
		if err := x.awaitFinished(after); err != nil {
			return err
		}
	}
	f.bases[sched.Slot], f.bases[sched.Staging] = unsafe.Add(f.turn.Slots, hostshm.SlotHeader), f.turn.Staging
	return nil
}

// advance points a frame at one of several tiles.
func (x *executor) advance(f *frame, tile int) {
	p := x.current
	if tile < x.tiles-1 {
		f.ops = p.full.ops
	}
	for _, space := range [...]sched.Space{sched.Src, sched.Dst} {
		if f.bases[space] != nil {
			f.bases[space] = unsafe.Add(f.bases[space], tile*p.Tile)
		}
	}
	if p == x.mapped && tile > 0 {
		for i := sched.Spaces; i < len(f.bases); i++ {
			f.bases[i] = unsafe.Add(f.bases[i], p.Tile)
		}
	}
}

func (x *executor) end(f *frame) {
	f.bases[sched.Src], f.bases[sched.Dst] = nil, nil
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

func (x *executor) perform(f *frame, ops []op) error {
	for i := range ops {
		switch o := &ops[i]; o.code {
		case opPost:
			x.board.Post(&f.turn, o.slot, x.comm.journal.tag)
			if x.claims {
				x.board.ClaimNext(x.current.Lockstep, x.bytes)
			}
		case opWait:
			if err := x.awaitFlag(&f.turn, int(o.peer), o.slot); err != nil {
				return err
			}
		case opCopy:
			copy(unsafe.Slice((*byte)(f.at(o.to)), o.bytes), unsafe.Slice((*byte)(f.at(o.from[0])), o.bytes))
		case opCopyStream:
			reduce.CopyStream(f.at(o.to), f.at(o.from[0]), o.bytes)
		case opCopyTee:
			reduce.CopyTee(f.at(o.to), f.at(o.out), f.at(o.from[0]), o.bytes, o.stream)
		case opPair:
			x.kernel.Pair(f.at(o.to), f.at(o.from[0]), f.at(o.from[1]), o.bytes)
		case opTee:
			x.kernel.Tee(f.at(o.to), f.at(o.out), f.at(o.from[0]), f.at(o.from[1]), o.bytes, o.stream)
		case opSpread:
			x.kernel.Spread(f.at(o.to), f.at(o.out), f.at(o.from[0]), f.at(o.from[1]), o.bytes)
		case opFold, opMean:
			x.fold(f, o)
		case opSend, opRecv, opAwait:
			if err := x.message(f, o); err != nil {
				return err
			}
		case opNothing:
		}
	}
	return nil
}

func (x *executor) fold(f *frame, o *op) {
	from := x.pointers[:len(o.from)]
	for i := range from {
		from[i] = f.at(o.from[i])
	}
	if o.code == opMean {
		x.kernel.Mean(f.at(o.to), f.at(o.out), from, o.weights, o.divisor, o.bytes, o.stream)
	} else {
		x.kernel.Fold(f.at(o.to), f.at(o.out), from, o.bytes, o.stream)
	}
	clear(from)
}

func (x *executor) message(f *frame, o *op) error {
	t, tag := &f.transfers[o.slot], x.comm.journal.tag
	// Before a post, this waits for the same send of an earlier tile.
	if t.listed {
		if err := x.finish(t); err != nil {
			return err
		}
	}
	switch {
	case o.code == opSend:
		x.send(t, o.link, f.buffer(o.from[0], o.bytes), tag)
	case o.code == opRecv:
		x.recv(t, o.link, f.buffer(o.to, o.bytes))
	case t.receive && (t.Tag != tag || t.N != len(t.Buf)):
		return x.comm.mismatch(int(o.peer))
	}
	return nil
}

// awaitFinished waits until every seat has finished a turn.
func (x *executor) awaitFinished(turn uint64) error {
	for seat := range x.seats {
		if word := x.board.Finished(seat); !cacheline.Spin(word, turn, x.comm.flagSpins) {
			if err := x.wait(&goal{word: word, level: turn, seat: seat, peer: x.seats[seat]}); err != nil {
				return err
			}
		}
	}
	x.board.AllFinished(turn)
	return nil
}

// awaitFlag waits for a seat to post, and checks that it is in the same call.
func (x *executor) awaitFlag(t *hostshm.Epoch, seat int, phase int32) error {
	note, level := x.board.Slot(t, seat), t.Level(phase)
	raised := cacheline.Spin(&note.Flag, level, x.comm.flagSpins) ||
		x.matesReached(t, level) && cacheline.Spin(&note.Flag, level, mateSpins)
	if !raised {
		if err := x.wait(&goal{word: &note.Flag, level: level, seat: seat, peer: x.seats[seat]}); err != nil {
			return err
		}
	}
	if note.Tag != x.comm.journal.tag {
		return x.comm.mismatch(x.seats[seat])
	}
	return nil
}

// matesReached reports whether the ranks that share this processor have all come
// as far as this one, so that handing it to them would gain nothing.
func (x *executor) matesReached(t *hostshm.Epoch, level uint64) bool {
	for _, seat := range x.mates {
		if x.board.Slot(t, seat).Flag.Load() < level {
			return false
		}
	}
	return len(x.mates) > 0 && x.current.Lockstep
}
