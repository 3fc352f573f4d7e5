package exec

import (
	"math/bits"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/sched"
)

// opcode is a step's action, narrowed to the routine that performs it.
type opcode uint8

const (
	opPost opcode = iota
	opWait
	opCopy
	opCopyOnce
	opCopyTee
	opPair
	opTee
	opSpread
	opFold
	opMean
	opShared // any of those from opCopy on, by workers
	opSend
	opRecv
	opAwait
	opNothing
)

func (c opcode) combines() bool { return opPair <= c && c <= opMean }

// operand is an offset from one of a frame's bases.
type operand struct{ base, offset int }

// op is a step with its addresses worked out for one length of tile.
type op struct {
	code, shared              opcode // the second is what opShared stands for
	stream                    bool   // write out, or else to, past the cache
	readsMode                 bool   // before it waits, for the floating-point op that follows
	request, localRank, phase int32
	claim                     int32 // bytes of a coming slot to prefetch afterwards
	bytes                     int
	to, out                   operand
	from                      []operand
	link                      *link.Link

	weights []float64 // nil unless it averages
	divisor float64
}

// geometry is all that a program's ops depend on, unless it is uneven.
type geometry struct {
	block, tile  int // bytes
	stream, mean bool
	float        bool // its arithmetic depends on the floating-point mode
	prefetch     bool // the slot of a coming call
}

// resolved is a program's ops for one geometry. Its slices are reused.
type resolved struct {
	geometry
	ops      []op
	operands []operand
	weights  []float64
}

// resolve brings r up to date.
func (p *program) resolve(r *resolved, g geometry) {
	if r.ops == nil || r.geometry != g {
		p.resolveFor(r, g, &sched.Tile{Bytes: g.tile})
	}
}

func (p *program) resolveFor(r *resolved, g geometry, tile *sched.Tile) {
	if r.ops == nil {
		r.ops = make([]op, len(p.Steps))
		r.operands = make([]operand, p.operands)
		r.weights = make([]float64, p.operands)
	}
	r.geometry = g
	used := 0
	for i := range p.Steps {
		s, o := &p.Steps[i], &r.ops[i]
		*o = op{request: s.Request, localRank: s.LocalRank, phase: s.Phase, from: r.operands[used:][:len(s.From)]}
		o.bytes = p.BytesIn(s, tile)
		o.to, o.out = p.locate(s.To, s, g.block, tile), p.locate(s.Out, s, g.block, tile)
		for k, ref := range s.From {
			o.from[k] = p.locate(ref, s, g.block, tile)
		}
		o.stream = g.stream && s.Out.Space != sched.None
		if s.To.Space == sched.None {
			o.to, o.out = o.out, o.to
		}
		o.code = p.narrow(s, o, g.mean)
		switch o.code {
		case opMean:
			o.weights = r.weights[used:][:len(s.From)]
			o.divisor = weigh(o.weights, s.From, p.ranks)
		case opSend, opRecv:
			o.link = p.links[i]
		default:
		}
		if p.sharer != nil && o.bytes >= shareFrom && (s.Action == sched.Copy || s.Action == sched.Combine) {
			o.code, o.shared = opShared, o.code
		}
		used += len(s.From)
	}
	if p.Inline {
		p.overlap(r, tile)
	}
}

// locate places a reference of step s.
func (p *program) locate(r sched.Ref, s *sched.Step, block int, tile *sched.Tile) operand {
	o := operand{int(r.Space), p.Offset(r, s, tile)}
	switch r.Space {
	case sched.Src, sched.Dst:
		if p.Uneven {
			o.base = blockBase(int(r.Index), r.Space)
		} else {
			o.offset += int(r.Index) * block
		}
	case sched.PeerSrc, sched.PeerDst:
		o.base = peerBase(int(r.Owner), r.Space)
	case sched.Staging:
		o.offset += int(r.Owner) * p.shareStride
	case sched.Slot:
		o.offset += int(r.Owner) * p.region.SlotStride
	default:
	}
	return o
}

func (p *program) narrow(s *sched.Step, o *op, mean bool) opcode {
	tee := o.out.base != int(sched.None)
	switch s.Action {
	case sched.Post:
		return opPost
	case sched.Wait:
		return opWait
	case sched.Send:
		return opSend
	case sched.Recv:
		return opRecv
	case sched.Await:
		return opAwait
	default:
	}
	switch copies, pair := s.Action == sched.Copy, len(s.From) == 2; {
	case o.bytes == 0:
		return opNothing
	case copies && !tee && p.readsOnce(s, o):
		return opCopyOnce
	case copies && (tee || o.stream || s.Out.Space != sched.None && o.bytes >= reduce.ShortCopy):
		return opCopyTee
	case copies:
		return opCopy
	case mean:
		return opMean
	case pair && o.stream && s.To.Space == sched.PeerDst && streamToPeer:
		return opSpread
	case pair && tee:
		return opTee
	case pair && !o.stream:
		return opPair
	default:
		return opFold
	}
}

// readsOnce reports whether a step copies a long sum that other ranks copy too, and that the
// next tiles overwrite. Shorter ones, and those that are streamed, gain nothing from CopyOnce.
func (p *program) readsOnce(s *sched.Step, o *op) bool {
	const long = 32 << 10
	return copyOnce && p.Collective == sched.AllReduce && !p.Hierarchical() && p.ranks > 2 &&
		s.From[0].Space == sched.Staging && o.bytes >= long && !o.stream
}

// weigh scales the operands of an average over n ranks. A partial sum is kept
// divided by a power of two near its number of ranks, which is exact and cannot
// overflow. The last step divides by n itself.
func weigh(weights []float64, from []sched.Ref, n int) (divisor float64) {
	scale := func(ranks int32) float64 { return float64(uint64(1) << bits.Len32(uint32(ranks-1))) }
	var total int32
	for i, r := range from {
		weights[i] = scale(r.Weight)
		total += r.Weight
	}
	if int(total) == n {
		return float64(n)
	}
	return scale(total)
}
