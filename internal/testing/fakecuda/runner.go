package fakecuda

import (
	"cmp"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
)

// runner does a stream's work. It holds the driver's lock except while it waits, so no
// memory goes away under it.
type runner struct {
	d *Driver
	s *stream

	sources [ptx.MaxSources]unsafe.Pointer
	scaler  reduce.Scaler
}

func (r *runner) run(op *operation) {
	r.d.delay(r.s)
	if r.s.err == nil && !r.d.closed {
		if err := r.execute(op); err != nil {
			r.s.err = r.d.fault(fmt.Errorf("illegal address on GPU %d: %w", r.s.ordinal, err))
		}
	}
	r.s.done++
	r.d.progress.Broadcast()
	for i := range op.graph {
		r.run(&op.graph[i])
	}
}

func (r *runner) execute(op *operation) error {
	switch op.kind {
	case follow:
		r.d.await(op.follows)
	case transfer:
		return r.transfer(op)
	case signal:
		return r.signal(op)
	case launch:
		return r.launch(op)
	}
	return nil
}

func (r *runner) transfer(op *operation) error {
	dst, _, dstErr := r.d.resolve(op.dst, (op.rows-1)*op.dstStride+op.bytes)
	src, _, srcErr := r.d.resolve(op.src, (op.rows-1)*op.srcStride+op.bytes)
	if err := cmp.Or(dstErr, srcErr); err != nil {
		return err
	}
	for row := range op.rows {
		copy(dst[row*op.dstStride:][:op.bytes], src[row*op.srcStride:])
	}
	return nil
}

// reach is resolve for what a device does without a copy engine, which takes peer access.
func (d *Driver) reach(ordinal int, address uintptr, bytes int) (unsafe.Pointer, error) {
	memory, r, err := d.resolve(address, bytes)
	if err == nil && r.owner != host && r.owner != ordinal && r.peers&(1<<ordinal) == 0 {
		err = fmt.Errorf("%#x belongs to GPU %d, and GPU %d has not imported it", address, r.owner, ordinal)
	}
	return unsafe.Pointer(unsafe.SliceData(memory)), err
}

// word returns nil for the address 0.
func (d *Driver) word(ordinal int, address uintptr) (*atomic.Uint32, error) {
	if address == 0 {
		return nil, nil
	}
	if address%4 != 0 {
		return nil, fmt.Errorf("the word at %#x is not aligned", address)
	}
	word, err := d.reach(ordinal, address, 4)
	return (*atomic.Uint32)(word), err
}

func (r *runner) signal(op *operation) error {
	store, err := r.d.word(r.s.ordinal, op.dst)
	if err != nil {
		return err
	}
	if store != nil {
		store.Store(op.value)
	}
	for looks := 0; !r.d.closed; looks++ {
		// The comparison wraps around, as CUDA's does.
		if word, err := r.d.word(r.s.ordinal, op.src); err != nil || word == nil || int32(word.Load()-op.until) >= 0 {
			return err
		}
		r.d.mu.Unlock()
		if looks < 20 {
			runtime.Gosched()
		} else {
			time.Sleep(time.Duration(min(looks, 1000)) * time.Microsecond)
		}
		r.d.mu.Lock()
	}
	return nil
}

func (r *runner) launch(op *operation) error {
	w := &op.work
	selector, err := r.d.word(r.s.ordinal, w.Select)
	if err != nil {
		return err
	}
	var version uint32
	if selector != nil {
		version = selector.Load()
	}
	if w.Routine == ptx.Poison && selector != nil && version == 0 || w.Routine != ptx.Poison && version > 1 {
		return nil
	}
	if w.Routine == ptx.Poison {
		version = 0
	}
	if w.Routine == ptx.Listed {
		return r.copyListed(op.from[0][0], w.Bytes)
	}
	var to, out unsafe.Pointer
	if to, err = r.d.reach(r.s.ordinal, w.To[version], w.Bytes); err != nil {
		return err
	}
	if w.Out[version] != 0 {
		if out, err = r.d.reach(r.s.ordinal, w.Out[version], w.Bytes); err != nil {
			return err
		}
	}
	for i, from := range op.from[:op.sources] {
		if r.sources[i], err = r.d.reach(r.s.ordinal, from[version], w.Bytes); err != nil {
			return err
		}
	}
	r.compute(op, to)
	if out != nil {
		copy(unsafe.Slice((*byte)(out), w.Bytes), unsafe.Slice((*byte)(to), w.Bytes))
	}
	return nil
}

func (r *runner) copyListed(address uintptr, most int) error {
	at, err := r.d.reach(r.s.ordinal, address, int(unsafe.Sizeof(ptx.Listing{})))
	if err != nil {
		return err
	}
	l := *(*ptx.Listing)(at)
	if l.Bytes > uint64(most) {
		return fmt.Errorf("a listing has %d bytes, and its launch %d", l.Bytes, most)
	}
	to, err := r.d.reach(r.s.ordinal, uintptr(l.To), int(l.Bytes))
	if err != nil {
		return err
	}
	from, err := r.d.reach(r.s.ordinal, uintptr(l.From), int(l.Bytes))
	if err == nil && !r.d.options.IdleListed {
		copy(unsafe.Slice((*byte)(to), l.Bytes), unsafe.Slice((*byte)(from), l.Bytes))
	}
	return err
}

func (r *runner) compute(op *operation, to unsafe.Pointer) {
	w, sources := &op.work, r.sources[:op.sources]
	switch w.Routine {
	case ptx.Copy:
		copy(unsafe.Slice((*byte)(to), w.Bytes), unsafe.Slice((*byte)(sources[0]), w.Bytes))
	case ptx.Fold:
		reduce.For(w.Type, w.Op).Fold(to, nil, sources, w.Bytes, false)
	case ptx.Mean:
		var weights []float64
		if op.weighted {
			weights = op.weights[:op.sources]
		}
		reduce.For(w.Type, reduce.Sum).Mean(to, nil, sources, weights, w.Divisor, w.Bytes, false)
	case ptx.Scale:
		r.scaler.Scale(w.Type, to, sources[0], op.weights[0], w.Bytes)
	case ptx.Poison:
		fill(unsafe.Slice((*byte)(to), w.Bytes), 0xFF)
	}
}
