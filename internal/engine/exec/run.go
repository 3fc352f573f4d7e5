package exec

import (
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// run takes the current program through every tile, with up to Frames open at
// once. Iteration i opens tile i, performs each stage on the tile that is its lag
// behind that one, and closes the oldest.
func (x *Executor) run(call *Call) error {
	p, tiles := x.current.program, x.current.tiles
	frames := x.space.frames[:p.Frames]
	p.calls.add(1)
	if w := &x.space; w.borrows {
		w.deal(w.borrow(w.open * w.perFrame))
	}
	for i := range tiles + len(frames) - 1 {
		if i < tiles {
			if err := x.openTile(frameOf(frames, i), i, call); err != nil {
				return err
			}
		}
		for _, s := range p.stages {
			if tile := i - s.lag; tile >= 0 && tile < tiles {
				f := frameOf(frames, tile)
				var err error
				if t := x.current.task; t != nil && t.relays {
					err = x.relay(f, s)
				} else {
					err = x.perform(f, f.ops[s.first:s.end])
				}
				if err != nil {
					return err
				}
			}
		}
		if oldest := i - len(frames) + 1; oldest >= 0 {
			if t := x.current.task; t != nil && t.relays {
				if err := x.closeOnGPU(t); err != nil {
					return err
				}
			}
			x.closeTile(frameOf(frames, oldest))
		}
	}
	if p.Requests > 0 {
		// Sends may outlive their tiles.
		if err := x.finishAll(); err != nil {
			return err
		}
		for i := range min(tiles, p.Frames) * p.Requests {
			x.space.transfers[i].Buf = nil
		}
	}
	x.space.handBack()
	return nil
}

func frameOf(frames []frame, tile int) *frame {
	if tile < len(frames) { // spares a small call the division
		return &frames[tile]
	}
	return &frames[tile%len(frames)]
}

// runInline is run for a repeated call that fits in the slots, where the
// bookkeeping of tiles would take as long as the exchange.
func (x *Executor) runInline(call *Call) error {
	p, f := x.current.program, &x.space.frames[0]
	p.calls.add(1)
	if after := p.region.Begin(&f.epoch, p.Lockstep, false); after != 0 {
		if err := x.local.awaitFinished(after); err != nil {
			return err
		}
	}
	bases := (*[sched.Spaces]unsafe.Pointer)(f.bases)
	bases[sched.Src], bases[sched.Dst] = call.Src, call.Dst
	bases[sched.Slot] = unsafe.Add(f.epoch.Slots, hostshm.SlotHeader)
	err := x.perform(f, p.last.ops)
	bases[sched.Src], bases[sched.Dst] = nil, nil
	if err == nil {
		p.region.End(&f.epoch, p.Lockstep)
	}
	return err
}

// openTile points a frame at a tile, and begins its epoch in the region.
func (x *Executor) openTile(f *frame, tile int, call *Call) error {
	p := x.current.program
	switch {
	case p.Uneven:
		x.uneven.openTile(f, p, tile, x.current.tiles)
	case tile < x.current.tiles-1:
		f.ops = p.full.ops
	default:
		f.ops = p.last.ops
	}
	f.bases[sched.Src], f.bases[sched.Dst] = call.Src, call.Dst
	if tile > 0 {
		if err := x.interrupted(); err != nil {
			return err
		}
		f.advance(tile, p.Tile, p == x.mapped)
	}
	if x.current.task != nil {
		if err := x.openTaskTile(f, tile); err != nil {
			return err
		}
	}
	if p.region == nil {
		return nil
	}
	if after := p.region.Begin(&f.epoch, p.Lockstep, !p.Inline && !p.onGPUs); after != 0 {
		if err := x.local.awaitFinished(after); err != nil {
			return err
		}
	}
	f.bases[sched.Slot] = unsafe.Add(f.epoch.Slots, hostshm.SlotHeader)
	f.bases[sched.Staging] = f.epoch.Staging
	if x.current.shares {
		f.bases[sched.Staging] = x.sharedBuffer(tile)
	}
	return nil
}

func (x *Executor) closeTile(f *frame) {
	f.bases[sched.Src], f.bases[sched.Dst] = nil, nil
	if p := x.current.program; p.region != nil {
		p.region.End(&f.epoch, p.Lockstep)
	}
}

func (x *Executor) perform(f *frame, ops []op) error {
	c := &x.current
	for i := range ops {
		switch o := &ops[i]; o.code {
		case opPost:
			c.region.Post(&f.epoch, o.phase, x.Journal.tag)
			if o.claim > 0 {
				c.region.PrefetchSlot(c.Lockstep, int(o.claim))
			}
		case opWait:
			if o.readsMode {
				x.local.mode.Begin()
			}
			if err := x.local.awaitFlag(&f.epoch, int(o.localRank), o.phase, c.Lockstep); err != nil {
				return err
			}
			if o.claim > 0 {
				c.region.PrefetchSlot(c.Lockstep, int(o.claim))
			}
		case opCopy:
			copy(unsafe.Slice((*byte)(f.at(o.to)), o.bytes), unsafe.Slice((*byte)(f.at(o.from[0])), o.bytes))
		case opCopyOnce:
			reduce.CopyOnce(f.at(o.to), f.at(o.from[0]), o.bytes)
		case opCopyTee:
			reduce.CopyTee(f.at(o.to), f.at(o.out), f.at(o.from[0]), o.bytes, o.stream)
		case opPair:
			c.kernel.Pair(f.at(o.to), f.at(o.from[0]), f.at(o.from[1]), o.bytes)
		case opTee:
			c.kernel.Tee(f.at(o.to), f.at(o.out), f.at(o.from[0]), f.at(o.from[1]), o.bytes, o.stream)
		case opSpread:
			c.kernel.Spread(f.at(o.to), f.at(o.out), f.at(o.from[0]), f.at(o.from[1]), o.bytes)
		case opFold, opMean:
			x.fold(f, o)
		case opShared:
			x.share(f, o)
		case opSend, opRecv, opAwait:
			if err := x.message(f, o); err != nil {
				return err
			}
		case opNothing:
		}
	}
	return nil
}

func (x *Executor) fold(f *frame, o *op) {
	from := x.space.pointers[:len(o.from)]
	for i := range from {
		from[i] = f.at(o.from[i])
	}
	if o.code == opMean {
		x.current.kernel.Mean(f.at(o.to), f.at(o.out), from, o.weights, o.divisor, o.bytes, o.stream)
	} else {
		x.current.kernel.Fold(f.at(o.to), f.at(o.out), from, o.bytes, o.stream)
	}
	clear(from)
}

func (x *Executor) message(f *frame, o *op) error {
	t, tag := &f.transfers[o.request], x.Journal.tag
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
		return x.mismatch(t.link.Peer)
	}
	return nil
}

// mismatch explains a tag from peer that is not the current collective's.
func (d *driver) mismatch(peer int) error {
	if err := d.Group.Mismatch(d.journal.Started(), peer, d.impatience()); err != nil {
		return err
	}
	return d.disagree(peer, d.call.String(), "a different batch, or a different call that its log no longer holds")
}

// impatience returns a function that reports whether the current call can wait no
// longer for a peer to explain a failure.
func (d *driver) impatience() func() bool {
	began := time.Now()
	timeout, _ := control.Limit(d.ownTimeout, d.Timeout)
	return func() bool { return d.ctx.Err() != nil || d.Closed.Load() || time.Since(began) > timeout }
}
