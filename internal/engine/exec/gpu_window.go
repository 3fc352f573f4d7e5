package exec

import (
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// The caller's side of a staged task: which of its buffers pass through which window.

// wholeTo is the most that is copied in one step, without regard to the call's plan.
const wholeTo = 256 << 10

func isShort(block []byte) bool { return 0 < len(block) && len(block) <= plan.AlwaysMerged }

// window adds an empty one.
func (s *staged) window() *device.Window {
	s.windows = slices.Grow(s.windows, 1)[:len(s.windows)+1]
	w := &s.windows[len(s.windows)-1]
	*w = device.Window{Blocks: w.Blocks[:0]}
	return w
}

func addBlock(w *device.Window, at unsafe.Pointer, bytes, rows int, out bool) bool {
	if at == nil || bytes == 0 {
		return false
	}
	w.Blocks = append(w.Blocks, device.Block{Address: uintptr(at), Bytes: bytes, Rows: rows, Out: out, Unit: bytes})
	return true
}

// buffer is one of the two of a call with equal blocks.
type buffer struct {
	at    *unsafe.Pointer
	space sched.Space
	rows  int
	out   bool
}

func (e *Env) buffers(call *Call) [2]buffer {
	collective := call.Kind().collective()
	dstRows, srcRows := collective.Segments(e.Size)
	sendsDst := collective == sched.Broadcast && call.Root() == e.Rank
	return [...]buffer{{&call.Src, sched.Src, srcRows, false}, {&call.Dst, sched.Dst, dstRows, !sendsDst}}
}

// stage gives a task its windows, and points its call at them.
func (s *Streams) stage(t *task) (fits bool) {
	call := &t.call
	call.InPlace = false
	switch {
	case call.Kind() == Batch:
		return s.stageWhole(t, t.fused)
	case call.Kind() == AllToAllV:
		return s.stageSwaps(t)
	case call.Kind().Uneven():
		return s.stageUneven(t)
	case s.span(call.Signature) <= wholeTo:
		return s.stageWhole(t, unsafe.Slice(call, 1))
	}
	p, w := s.program(call.key(call.bytes())), t.window()
	for _, b := range s.buffers(call) {
		if addBlock(w, *b.at, call.bytes(), b.rows, b.out) {
			w.Blocks[len(w.Blocks)-1].Unit = p.Tile
			t.bases = append(t.bases, int(b.space))
		}
		*b.at = nil
	}
	t.hook()
	fits = w.Cut(s.ring, p.Frames)
	t.stride = w.Blocks[0].Stride
	return fits
}

func (t *task) hook() {
	t.hooked = true
	t.scaled, t.scale = t.call.Scaled, t.call.Scale
	t.call.Scaled = false
}

func (s *Streams) stageWhole(t *task, calls []Call) bool {
	w := t.window()
	for i := range calls {
		for _, b := range s.buffers(&calls[i]) {
			addBlock(w, *b.at, calls[i].bytes(), b.rows, b.out)
		}
	}
	fits := w.CutInto(s.ring, 1, 1)
	next := 0
	for i := range calls {
		calls[i].InPlace = false
		for _, b := range s.buffers(&calls[i]) {
			if *b.at != nil && calls[i].Count > 0 {
				*b.at = w.At(&w.Blocks[next], 0)
				next++
			}
		}
	}
	return fits
}

func (s *Streams) stageUneven(t *task) bool {
	call, w := &t.call, t.window()
	var u uneven
	list := u.view(call, s.Rank, s.Size)
	for space, blocks := range [...][][]byte{sched.Src: u.src, sched.Dst: u.dst} {
		for i, block := range blocks {
			if addBlock(w, address(block), len(block), 1, sched.Space(space) == sched.Dst) {
				t.bases = append(t.bases, blockBase(i, sched.Space(space)))
			}
		}
	}
	t.hook()
	if list == nil {
		// The tiles depend on lengths that this rank has yet to hear. Its one block takes the
		// whole ring, in which a tile may then lie across the end.
		const chunk = 1 << 20
		for i := range w.Blocks {
			w.Blocks[i].Unit = chunk
		}
		return w.CutInto(s.ring, 1, len(s.ring.In.Host)/chunk)
	}
	t.dst = append(t.dst, list...)
	if call.listsDst() {
		call.Dst = address(t.dst)
	} else {
		call.Src = address(t.dst)
	}
	s.lengths = s.lengths[:0]
	for _, block := range list {
		s.lengths = append(s.lengths, len(block))
	}
	p := s.program(call.unevenKey(s.planner, s.lengths))
	tiles := p.Tiles(s.lengths)
	for i := range w.Blocks {
		w.Blocks[i].Unit = sched.TileStride(w.Blocks[i].Bytes, tiles)
	}
	return w.Cut(s.ring, p.Frames)
}

func (s *Streams) stageSwaps(t *task) bool {
	call := &t.call
	t.dst = append(t.dst, unsafe.Slice((*[]byte)(call.Dst), s.Size)...)
	t.src = append(t.src, unsafe.Slice((*[]byte)(call.Src), s.Size)...)
	call.Dst, call.Src = address(t.dst), address(t.src)
	t.dst[s.Rank], t.src[s.Rank] = nil, nil // the stream copies this rank's own
	t.places = slices.Grow(t.places, 2*s.Size)[:2*s.Size]

	fits := s.stageShort(t.window(), t.src, false)
	for first := 0; first < s.Size; first += swapsAtOnce {
		w := t.window()
		for peer := range s.partners(first) {
			for space, block := range [...][]byte{sched.Src: t.src[peer], sched.Dst: t.dst[peer]} {
				if len(block) > plan.AlwaysMerged {
					t.places[blockBase(peer, sched.Space(space))-sched.Spaces] = place{len(t.windows) - 1, len(w.Blocks)}
					addBlock(w, address(block), len(block), 1, sched.Space(space) == sched.Dst)
					w.Blocks[len(w.Blocks)-1].Unit = swapPiece
				}
			}
		}
		if len(w.Blocks) == 0 {
			t.windows = t.windows[:len(t.windows)-1]
		} else {
			fits = w.Cut(s.ring, 1) && fits
		}
	}
	fits = s.stageShort(t.window(), t.dst, true) && fits

	t.short = t.short[:0]
	for _, list := range [...][][]byte{t.src, t.dst} {
		for i, block := range list {
			if isShort(block) {
				t.short = slices.Grow(t.short, len(block))[:len(t.short)+len(block)]
				list[i] = t.short[len(t.short)-len(block):]
			}
		}
	}
	return fits
}

func (s *Streams) stageShort(w *device.Window, list [][]byte, out bool) bool {
	for _, block := range list {
		if isShort(block) {
			addBlock(w, address(block), len(block), 1, out)
		}
	}
	return w.CutInto(s.ring, 1, 1)
}

// enqueueWindows enqueues a staged task's copies.
func (s *Streams) enqueueWindows(t *task) {
	for i := range t.windows {
		w := &t.windows[i]
		for k := range w.Rounds() {
			w.Fill(&s.stream, k)
			w.Drain(&s.stream, k)
		}
	}
}
