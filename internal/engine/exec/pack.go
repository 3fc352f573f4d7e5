package exec

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/sched"
)

// Fusing saves a call's latency for two more copies, so it pays up to the bytes that
// can be copied in that time.
const (
	fuseOnHost, fuseOnNetwork = 4 << 10, 32 << 10 // in one call's longer buffer

	fusedBytes = 1 << 20 // in a fused call's, so that the copies stay in the cache
)

// NewBatch returns the call that runs some collectives as one. It keeps the slice.
func NewBatch(calls []Call) Call {
	return Call{Signature: Sign(Batch, 0, 0, 0, len(calls)), Src: unsafe.Pointer(&calls[0])}
}

// packer runs the calls whose input is first copied: fused ones, and scaled ones.
type packer struct {
	executor *Executor
	packed   Call
	blocks   [][]byte // of a scaled ReduceScatterV
	scaler   reduce.Scaler
}

// packBuffers is shared by the communicators, and is collected once it is idle.
var packBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (p *packer) run(ctx context.Context, call *Call) error {
	if call.Kind() == ReduceScatterV {
		return p.runScaledBlocks(ctx, call)
	}
	if call.Kind() != Batch {
		return p.runPacked(ctx, unsafe.Slice(call, 1))
	}
	for calls := range p.runs(unsafe.Slice((*Call)(call.Src), call.Count)) {
		var err error
		if len(calls) == 1 {
			err = p.executor.Run(ctx, &calls[0])
		} else {
			err = p.runPacked(ctx, calls)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// runs sorts a batch, and yields the calls that run as one. Every rank has the same
// signatures, and so makes the same order and the same cuts.
func (p *packer) runs(calls []Call) func(yield func([]Call) bool) {
	return func(yield func([]Call) bool) {
		slices.SortStableFunc(calls, func(a, b Call) int { return cmp.Compare(p.class(a.Signature), p.class(b.Signature)) })
		for rest := calls; len(rest) > 0; {
			n := p.fusable(rest)
			if !yield(rest[:n]) {
				return
			}
			rest = rest[n:]
		}
	}
}

// class is the same for calls that may be fused, and 0 for one that may not.
func (p *packer) class(s Signature) uint64 {
	limit := fuseOnNetwork
	if len(p.executor.local.ranks) == p.executor.Size {
		limit = fuseOnHost
	}
	if s.Kind() >= AllToAllV || s.Count == 0 || p.executor.span(s) > limit {
		return 0
	}
	return s.packed + 1
}

// span returns the bytes in a call's longer buffer.
func (e *Env) span(s Signature) int {
	return s.bytes() * max(sched.Collective(s.Kind()).Segments(e.Size))
}

// fusable returns how many of the first calls run as one.
func (p *packer) fusable(calls []Call) int {
	class := p.class(calls[0].Signature)
	n, bytes := 1, p.executor.span(calls[0].Signature)
	for ; class != 0 && n < len(calls) && p.class(calls[n].Signature) == class; n++ {
		bytes += p.executor.span(calls[n].Signature)
		if bytes > fusedBytes {
			break
		}
	}
	return n
}

// runPacked runs one call, each of whose blocks is those of the calls end to end.
func (p *packer) runPacked(ctx context.Context, calls []Call) error {
	x, first := p.executor, &calls[0]
	collective := sched.Collective(first.Kind())
	dstBlocks, srcBlocks := collective.Segments(x.Size)
	packed := &p.packed
	*packed = Call{Signature: first.Signature, Dst: first.Dst, Timeout: first.Timeout}
	defer func() { *packed = Call{} }()
	fused := len(calls) > 1
	for i := range calls[1:] {
		packed.Count += calls[1+i].Count
		if own := calls[1+i].Timeout; cmp.Or(own, x.Timeout) < cmp.Or(packed.Timeout, x.Timeout) {
			packed.Timeout = own
		}
		// Ranks that cut the same total differently must not match.
		x.Journal.tag = Mix(x.Journal.tag ^ calls[i].hash())
	}

	pooled := packBuffers.Get().(*[]byte)
	defer packBuffers.Put(pooled)
	sendsDst := collective == sched.Broadcast && first.Root() == x.Rank
	switch block := packed.bytes(); {
	case block == 0:
	case fused:
		*pooled = grown(*pooled, 2*fusedBytes)
		if first.Src != nil {
			packed.Src = unsafe.Pointer(&(*pooled)[0])
		}
		if first.Dst != nil {
			packed.Dst = unsafe.Pointer(&(*pooled)[fusedBytes])
		}
	case first.Dst != nil && srcBlocks == 1:
		packed.Src, packed.InPlace = first.Dst, true
	default:
		*pooled = grown(*pooled, block*srcBlocks)
		packed.Src = unsafe.Pointer(&(*pooled)[0])
	}

	for i, at := 0, 0; i < len(calls); i++ {
		switch call := &calls[i]; {
		case sendsDst:
			p.copyBlocks(call, unsafe.Add(packed.Dst, at), packed.bytes(), call.Dst, call.bytes(), 1, false)
		case packed.Src != nil:
			p.copyBlocks(call, unsafe.Add(packed.Src, at), packed.bytes(), call.Src, call.bytes(), srcBlocks, call.Scaled)
		}
		at += calls[i].bytes()
	}
	if err := x.Run(ctx, packed); err != nil || !fused || sendsDst || packed.Dst == nil {
		return err
	}
	for i, at := 0, 0; i < len(calls); i++ {
		call := &calls[i]
		p.copyBlocks(call, call.Dst, call.bytes(), unsafe.Add(packed.Dst, at), packed.bytes(), dstBlocks, false)
		at += call.bytes()
	}
	return nil
}

// runScaledBlocks runs a ReduceScatterV on a scaled copy of its blocks.
func (p *packer) runScaledBlocks(ctx context.Context, call *Call) error {
	blocks, total := unsafe.Slice((*[]byte)(call.Src), p.executor.Size), 0
	for _, block := range blocks {
		total += len(block)
	}
	pooled := packBuffers.Get().(*[]byte)
	defer packBuffers.Put(pooled)
	*pooled = grown(*pooled, total)
	p.blocks = grown(p.blocks, len(blocks))
	defer clear(p.blocks)
	free := *pooled
	for i, block := range blocks {
		p.blocks[i], free = free[:len(block)], free[len(block):]
		p.copy(call, address(p.blocks[i]), address(block), len(block), true)
	}
	p.packed = Call{Signature: call.Signature, Dst: call.Dst, Src: address(p.blocks), Own: call.Own, Timeout: call.Timeout}
	defer func() { p.packed = Call{} }()
	return p.executor.Run(ctx, &p.packed)
}

// copyBlocks copies or scales a call's blocks, which lie a stride apart on each side.
func (p *packer) copyBlocks(call *Call, dst unsafe.Pointer, dstStride int, src unsafe.Pointer, srcStride, blocks int, scale bool) {
	for block := 0; block < blocks && call.Count > 0; block++ {
		p.copy(call, unsafe.Add(dst, block*dstStride), unsafe.Add(src, block*srcStride), call.bytes(), scale)
	}
}

// kernelPiece bounds what a kernel is given at once, since assembly cannot be preempted.
const kernelPiece = 1 << 20

func (p *packer) copy(call *Call, dst, src unsafe.Pointer, bytes int, scaled bool) {
	if scaled {
		scale(&p.scaler, call.elem(), dst, src, call.Scale, bytes)
		return
	}
	for at := 0; at < bytes; at += kernelPiece {
		reduce.CopyTee(unsafe.Add(dst, at), nil, unsafe.Add(src, at), min(kernelPiece, bytes-at), false)
	}
}

func scale(s *reduce.Scaler, elem reduce.Type, dst, src unsafe.Pointer, factor float64, bytes int) {
	for at := 0; at < bytes; at += kernelPiece {
		s.Scale(elem, unsafe.Add(dst, at), unsafe.Add(src, at), factor, min(kernelPiece, bytes-at))
	}
}
