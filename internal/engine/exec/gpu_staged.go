package exec

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/sched"
)

// staged is a task that the host runs like any other call, on copies of its buffers in pinned
// memory. Its peers cannot tell it from one on host buffers.
type staged struct {
	windows []device.Window
	at      int // the one that is open

	// A call that is hooked sees a tile at a time. Its blocks have these frame bases, and rows so far apart.
	hooked bool
	bases  []int
	stride int

	scaled bool // the input is multiplied as it comes
	scale  float64
	scaler reduce.Scaler

	alone bool // the communicator has one rank, so the stream does it all

	// An AllToAllV has lists of its own, in which the short blocks are the host's.
	dst, src [][]byte
	short    []byte
	places   []place // of the long blocks, by blockBase
}

type place struct{ window, block int }

// emptied keeps only the memory.
func (s *staged) emptied() staged {
	clear(s.dst)
	clear(s.src)
	return staged{windows: s.windows[:0], bases: s.bases[:0], dst: s.dst[:0], src: s.src[:0], short: s.short, places: s.places[:0]}
}

// runStaged returns the stream's last step.
func (x *Executor) runStaged(ctx context.Context, t *task) (last uint32, err error) {
	if t.gated {
		t.sem.Start(0)
	}
	t.at = 0
	for i := range t.windows {
		t.windows[i].Rewind()
	}
	switch call := &t.call; {
	case t.hooked:
		x.current = prepared{}
		err = x.Run(ctx, call)
	case t.alone:
	case call.Kind() == AllToAllV:
		err = x.runSwaps(ctx, t)
	default:
		if err = x.slide(t, 0, 0, 1); err == nil {
			err = x.Run(ctx, call)
		}
	}
	if err != nil {
		return 0, err
	}
	end := len(t.windows) - 1
	return t.sem.Last, x.slide(t, end, t.windows[end].Chunks, 0)
}

// slide finishes a task's earlier windows, hands back the first so many chunks of one, and waits
// until so many are ready.
func (d *driver) slide(t *task, window, passed, needed int) error {
	for ; t.at < window; t.at++ {
		if err := d.slide(t, t.at, t.windows[t.at].Chunks, 0); err != nil {
			return err
		}
	}
	w := &t.windows[window]
	for ; w.Reached < max(passed, needed); w.Reached++ {
		w.Pass(min(passed, w.Reached))
		if w.Reached-w.Passed >= w.Depth() {
			return d.giveUp(errNoWindow(t.call.Signature))
		}
		if err := d.awaitStream(func() bool { return w.Ready(w.Reached) }, d.interrupted); err != nil {
			return err
		}
		if t.scaled {
			t.scaleChunk(w, w.Reached)
		}
	}
	w.Pass(passed)
	return nil
}

func errNoWindow(call Signature) error {
	return fmt.Errorf("the tiles of %v on so many ranks do not fit in the GPU's staging buffers; make the call in shorter pieces", call)
}

func (t *task) scaleChunk(w *device.Window, chunk int) {
	for i := range w.Blocks {
		b := &w.Blocks[i]
		if b.Out || chunk*b.Chunk >= b.Bytes {
			continue
		}
		piece := w.Piece(b, chunk*b.Chunk)
		for row := range b.Rows {
			at := unsafe.Add(address(piece), row*b.Stride)
			scale(&t.scaler, t.call.elem(), at, at, t.scale, len(piece))
		}
	}
}

// showTile points a frame at its tile in the window, and lets go of those that are closed.
func (x *Executor) showTile(f *frame, tile int) error {
	c := &x.current
	t, w := c.task, &c.task.windows[0]
	passed, needed := w.Chunks-1, 0 // the last one lets the stream leave the call
	for i := range w.Blocks {
		b, stride := &w.Blocks[i], c.Tile
		if c.Uneven {
			stride = sched.TileStride(b.Bytes, c.tiles)
		}
		if oldest := max(0, tile-c.Frames+1) * stride; oldest < b.Bytes {
			passed = min(passed, oldest/b.Chunk)
		}
		if from := tile * stride; from < b.Bytes {
			needed = max(needed, (min(from+stride, b.Bytes)-1)/b.Chunk+1)
			f.bases[t.bases[i]] = w.At(b, from)
		}
	}
	return x.slide(t, 0, passed, needed)
}

// runSwaps runs an AllToAllV. Its first window brings the short blocks and its last takes
// them back. Between them is one for each group of partners.
func (x *Executor) runSwaps(ctx context.Context, t *task) error {
	if err := x.slide(t, 0, 0, 1); err != nil {
		return err
	}
	eachShort(&t.windows[0], t.src, func(pinned, short []byte) { copy(short, pinned) })
	x.swapper.task = t
	err := x.Run(ctx, &t.call)
	x.swapper.task = nil
	end := len(t.windows) - 1
	if err == nil {
		err = x.slide(t, end, 0, 1)
	}
	if err == nil {
		eachShort(&t.windows[end], t.dst, func(pinned, short []byte) { copy(pinned, short) })
	}
	return err
}

func eachShort(w *device.Window, list [][]byte, f func(pinned, short []byte)) {
	i := 0
	for _, block := range list {
		if isShort(block) {
			f(w.Piece(&w.Blocks[i], 0), block)
			i++
		}
	}
}

// showPiece returns the host's copy of the piece at an offset of a long block of an AllToAllV.
// The pieces before it are finished.
func (d *driver) showPiece(t *task, base, at int) ([]byte, error) {
	place := t.places[base-sched.Spaces]
	w := &t.windows[place.window]
	b := &w.Blocks[place.block]
	err := d.slide(t, place.window, at/b.Chunk, at/b.Chunk+1)
	return piece(w.Piece(b, at), 0), err
}
