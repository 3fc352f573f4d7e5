package exec

import (
	"unsafe"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// workspace is the memory that collectives reuse. It only grows.
type workspace struct {
	frames    []frame
	transfers []transfer
	pointers  []unsafe.Pointer // the operands of one op
	scratch   []byte
}

// frame is the state of one open tile.
type frame struct {
	bases     []unsafe.Pointer // for each space, and then see peerBase
	ops       []op
	epoch     hostshm.Epoch
	transfers []transfer
}

// peerBase returns the index in frame.bases of a local rank's mapped buffer.
func peerBase(localRank int, space sched.Space) int {
	return sched.Spaces + 2*localRank + int(space-sched.PeerSrc)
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

// fit makes room for a program to run on so many tiles, among so many local ranks.
func (w *workspace) fit(p *program, tileBytes, tiles, localRanks int) {
	open := min(tiles, p.Frames)
	w.frames = grown(w.frames, p.Frames)
	w.transfers = grown(w.transfers, open*p.Requests)
	w.pointers = grown(w.pointers, p.widest)
	perFrame := p.Scratch * p.PartBytes(tileBytes)
	scratch := w.reserve(open * perFrame)
	for i := range open {
		f := &w.frames[i]
		f.bases = grown(f.bases, peerBase(localRanks, sched.PeerSrc))
		f.transfers = w.transfers[i*p.Requests:][:p.Requests]
		if perFrame > 0 {
			f.bases[sched.Scratch] = unsafe.Pointer(&scratch[i*perFrame])
		}
	}
}

// grown returns s, or a longer slice in its place. It is only for idle memory.
func grown[T any](s []T, n int) []T {
	if len(s) < n {
		return make([]T, n)
	}
	return s
}

// reserve returns scratch memory that is aligned to a cache line.
func (w *workspace) reserve(bytes int) []byte {
	if len(w.scratch) < bytes {
		// Powers of two bound the garbage that a rising series of sizes leaves.
		size := min(1<<plan.SizeClass(bytes), sched.ScratchBytes)
		w.scratch = make([]byte, max(size, bytes, sched.PartAlign))
	}
	return w.scratch
}
