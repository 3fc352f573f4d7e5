package exec

import (
	"unsafe"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// workspace is the memory that collectives reuse. It only grows.
type workspace struct {
	frames    []frame
	transfers []transfer
	pointers  []unsafe.Pointer // the operands of one op

	open, perFrame int  // the frames in use, and the scratch of each
	borrows        bool // that is too much to own
	own            []byte
	borrowed       *[]byte
}

// frame is the state of one open tile.
type frame struct {
	bases     []unsafe.Pointer // for each space, and then see peerBase and blockBase
	ops       []op
	epoch     hostshm.Epoch
	transfers []transfer
}

// peerBase returns the index in frame.bases of a local rank's mapped buffer.
func peerBase(localRank int, space sched.Space) int {
	return sched.Spaces + 2*localRank + int(space-sched.PeerSrc)
}

// blockBase returns the index in frame.bases of a block of an uneven call.
func blockBase(block int, space sched.Space) int {
	return sched.Spaces + 2*block + int(space-sched.Src)
}

func (f *frame) at(o operand) unsafe.Pointer { return unsafe.Add(f.bases[o.base], o.offset) }

// buffer returns a message's memory.
func (f *frame) buffer(o operand, bytes int) []byte {
	if bytes == 0 {
		return nil // its address may lie past the end of the caller's slice
	}
	return unsafe.Slice((*byte)(f.at(o)), bytes)
}

// advance moves the caller's buffers from the first tile to a later one, and the
// peers' mapped buffers from the tile before.
func (f *frame) advance(tile, tileBytes int, mapped bool) {
	for _, space := range [...]sched.Space{sched.Src, sched.Dst} {
		if f.bases[space] != nil {
			f.bases[space] = unsafe.Add(f.bases[space], tile*tileBytes)
		}
	}
	for i := sched.Spaces; mapped && i < len(f.bases); i++ {
		f.bases[i] = unsafe.Add(f.bases[i], tileBytes)
	}
}

// fit makes room for a program to run on so many tiles, none larger than the given one,
// with the buffers of so many ranks in view.
func (w *workspace) fit(p *program, tile *sched.Tile, tiles, ranks int) {
	w.open = min(tiles, p.Frames)
	w.frames = grown(w.frames, p.Frames)
	w.transfers = grown(w.transfers, w.open*p.Requests)
	w.pointers = grown(w.pointers, p.widest)
	for i := range w.open {
		f := &w.frames[i]
		f.bases = grown(f.bases, peerBase(ranks, sched.PeerSrc))
		f.transfers = w.transfers[i*p.Requests:][:p.Requests]
	}
	w.perFrame = p.ScratchBytes(p.Schedule, tile)
	w.borrows = w.open*w.perFrame > ownScratch
	if !w.borrows {
		w.own = fitted(w.own, w.open*w.perFrame)
		w.deal(w.own)
	}
}

// deal shares scratch out among the frames.
func (w *workspace) deal(scratch []byte) {
	for i := range w.open {
		w.frames[i].bases[sched.Scratch] = unsafe.Add(unsafe.Pointer(unsafe.SliceData(scratch)), i*w.perFrame)
	}
}

// borrow returns scratch that the call must hand back if it succeeds.
func (w *workspace) borrow(bytes int) []byte {
	if w.borrowed == nil {
		w.borrowed = spareScratch.get()
	}
	*w.borrowed = fitted(*w.borrowed, bytes)
	return *w.borrowed
}

// handBack ends a loan, if there is one. No transfer may be open.
func (w *workspace) handBack() {
	if w.borrowed == nil {
		return
	}
	spareScratch.put(w.borrowed)
	w.borrowed = nil
	for i := range w.open {
		w.frames[i].bases[sched.Scratch] = nil
	}
}

// grown returns s, or a longer slice in its place. It is only for idle memory.
func grown[T any](s []T, n int) []T {
	if len(s) < n {
		return make([]T, n)
	}
	return s
}
