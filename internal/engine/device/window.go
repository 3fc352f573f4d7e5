package device

import (
	"math/bits"
	"unsafe"
)

// Block is a caller's buffer, as rows of equal length that lie end to end.
type Block struct {
	Address     uintptr
	Bytes, Rows int
	Out         bool // the call writes it

	// Unit is the bytes of a row that the host needs in one piece, at each multiple of it.
	Unit int

	// Chunk is the bytes of a row that one step copies, and Stride the room for a row in the ring.
	Chunk, Stride int
	at            int
}

// Window shows the host a caller's buffers through a ring, a few chunks at a time. In step k
// the stream copies in chunk k of every row that is read. When the host has passed that
// chunk, the stream copies out its part of every row that is written.
type Window struct {
	Blocks []Block
	Chunks int

	// Reached and Passed count the chunks that the host has begun and finished.
	Reached, Passed int

	ring  Ring
	depth int // chunks in the ring
	sem   *Semaphore
	first uint32 // steps before this window's

	listed, copied int // chunks, if it has a Copier
}

const (
	// A chunk is long enough to hide its three calls of the driver, and short enough for
	// the first and the last, which nothing overlaps, to count for little.
	shortestChunk, longestChunk = 256 << 10, 4 << 20
	fewestChunks                = 16

	spareChunks = 3 // being copied, beside those that the host has open

	blockAlign = 256
)

// Cut chooses the chunks, for a host that works on so many units at once. It reports
// whether those fit in the ring.
func (w *Window) Cut(ring Ring, open int) bool {
	room := len(ring.In.Host)
	unit := w.widest(func(b *Block) int { return min(b.Unit, b.Bytes) })
	all := w.widest(func(b *Block) int { return b.Bytes })
	units := max(1, min(max(all/fewestChunks, shortestChunk), longestChunk, room/4)/max(unit, 1))
	needed := ceilDiv(open-1, units) + 1
	for depth := needed + spareChunks; depth >= needed; depth-- {
		if w.CutInto(ring, units, depth) {
			return true
		}
	}
	return units > 1 && w.CutInto(ring, 1, open)
}

// CutInto makes chunks of so many units, and reports whether depth of them fit in the ring.
func (w *Window) CutInto(ring Ring, units, depth int) bool {
	w.ring, w.Chunks = ring, 1
	var in, out int
	for i := range w.Blocks {
		b, used := &w.Blocks[i], &in
		if b.Out {
			used = &out
		}
		b.Chunk = max(1, units*b.Unit)
		b.Stride = min(b.Bytes, depth*b.Chunk)
		b.at = roundUp(*used, min(blockAlign, 1<<bits.Len(uint(b.Bytes)))) // so that padding at most triples a batch
		*used = b.at + b.Rows*b.Stride
		w.Chunks = max(w.Chunks, ceilDiv(b.Bytes, b.Chunk))
	}
	w.depth = min(depth, w.Chunks)
	return in <= len(ring.In.Host) && out <= len(ring.Out.Host)
}

// widest adds up a length over the rows that are read, and over those that are written, and returns the greater.
func (w *Window) widest(length func(*Block) int) int {
	var in, out int
	for i := range w.Blocks {
		if b := &w.Blocks[i]; b.Out {
			out += b.Rows * length(b)
		} else {
			in += b.Rows * length(b)
		}
	}
	return max(in, out)
}

// Depth returns the chunks that the host may have open.
func (w *Window) Depth() int { return w.depth }

// Follow puts the window's steps after the semaphore's last.
func (w *Window) Follow(sem *Semaphore) {
	w.sem, w.first = sem, sem.Last
	sem.Last += uint32(w.Chunks)
}

func (w *Window) memory(b *Block) Memory {
	if b.Out {
		return w.ring.Out
	}
	return w.ring.In
}

// Fill enqueues the first half of round k: a step, if there is one left.
func (w *Window) Fill(s *Stream, k int) {
	if k >= w.Chunks {
		return
	}
	for i := range w.Blocks {
		if b := &w.Blocks[i]; !b.Out && k*b.Chunk < b.Bytes {
			from, bytes := b.chunk(k)
			s.Copy(w.ring.In.Address+uintptr(b.at+from%b.Stride), b.Stride, b.Address+uintptr(from), b.Bytes, bytes, b.Rows)
		}
	}
	s.Done(w.sem, w.first+uint32(k+1))
}

// Drain enqueues the second half of round k, which frees the room for the next step.
func (w *Window) Drain(s *Stream, k int) {
	k -= w.depth - 1
	if k < 0 || k >= w.Chunks {
		return
	}
	s.Await(w.sem, w.first+uint32(k+1))
	for i := range w.Blocks {
		if b := &w.Blocks[i]; b.Out && k*b.Chunk < b.Bytes {
			from, bytes := b.chunk(k)
			s.Copy(b.Address+uintptr(from), b.Bytes, w.ring.Out.Address+uintptr(b.at+from%b.Stride), b.Stride, bytes, b.Rows)
		}
	}
}

// Rounds returns the number of rounds.
func (w *Window) Rounds() int { return w.Chunks + w.depth - 1 }

func (b *Block) chunk(k int) (from, bytes int) {
	return k * b.Chunk, max(0, min(b.Chunk, b.Bytes-k*b.Chunk))
}

// Rewind prepares the host's side for a run.
func (w *Window) Rewind() { w.Reached, w.Passed = 0, 0 }

// Ready reports whether the host may begin a chunk.
func (w *Window) Ready(chunk int) bool { return w.sem.Done(w.first + uint32(chunk+1)) }

// Pass hands the first so many chunks back to the stream. They must have been ready.
func (w *Window) Pass(chunks int) {
	if chunks > w.Passed {
		w.Passed = chunks
		w.sem.Clear(w.first + uint32(chunks))
	}
}

// At returns where the host finds an offset of a block's first row. The next row is Stride further.
func (w *Window) At(b *Block, offset int) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(unsafe.SliceData(w.memory(b).Host)), b.at+offset%max(b.Stride, 1))
}

// Piece returns a block's first row from an offset to the end of that chunk.
func (w *Window) Piece(b *Block, offset int) []byte {
	return unsafe.Slice((*byte)(w.At(b, offset)), min(b.Chunk-offset%b.Chunk, b.Bytes-offset))
}

// OnGPU reports whether the host may only hand the window's memory to an adapter.
func (w *Window) OnGPU() bool { return w.ring.In.OnGPU }
