package ptx

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/weftccl/weft/internal/base/fpmode"
	"github.com/weftccl/weft/internal/base/reduce"
)

const (
	blockThreads = 512
	vectorBytes  = 16

	// busyVectors is how many loads in flight, for each thread of one block on every
	// multiprocessor, keep memory busy. The other thread slots stay free for the caller's kernels.
	busyVectors = 4
)

// parameter is what every kernel takes. The module gets its offsets from this type.
type parameter struct {
	selector uint64
	// The body is the whole vectors that follow the head, and the edges are all other bytes.
	head, body, edges uint64
	sources           uint64
	versions          [2]operands

	order   order
	largest uint64       // the greatest Mean that has not overflowed
	passes  [2]weighting // the second is for an element that has
}

type operands struct {
	to, out uint64
	from    [MaxSources]uint64
}

// weighting holds floats of the type that the kernel computes in.
type weighting struct {
	divisor uint64
	weights [MaxSources]uint64
}

// Launcher turns Work into the arguments of a launch. The zero value is ready.
type Launcher struct{ p parameter }

// Prepare returns the index in Entries of the kernel for w, the shape of its launch, and its
// one parameter, which is valid until the next call. The kernel needs no dynamic shared memory.
//
// The work must be valid: a type and op that reduce.For has, floats for Mean and Scale,
// 1 to MaxSources sources, and operands that are aligned to their elements' parts.
func (l *Launcher) Prepare(w *Work, multiprocessors int) (entry, blocks, threads int, params []byte) {
	p := &l.p
	some, differing := p.setOperands(w)
	params = unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
	switch {
	case w.Routine == Listed:
		return listedEntry, min(listedBlocks, 1+w.Bytes/(blockThreads*vectorBytes)), blockThreads, params
	case w.Routine == Poison:
		entry = poisonEntry
	case w.Routine == Copy, w.Routine == Fold && len(w.From) == 1:
		entry = copyEntries[bits.TrailingZeros64(some|differing|uint64(w.Bytes)|8)]
	case w.Routine == Fold:
		entry = foldEntries[w.Type][w.Op]
		p.order = orderOf(w.Type, w.Op)
	default:
		entry = meanEntries[partOf(w.Type)]
		p.setWeights(w)
	}
	k := kernels[entry]
	size := uint64(k.size * k.parts)

	p.head, p.body = 0, 0
	if head := -some % vectorBytes; differing%vectorBytes == 0 && head%size == 0 && head < uint64(w.Bytes) {
		p.head = head
		p.body = (uint64(w.Bytes) - head) / vectorBytes * vectorBytes
	}
	p.edges = uint64(w.Bytes) - p.body

	most := multiprocessors * busyVectors
	if w.Routine == Poison {
		most = 1 // it nearly always finds that it has nothing to do
	} else if p.body > 0 {
		most /= k.vectors
	}
	accesses := int(max(p.body/vectorBytes, p.edges/size))
	blocks = max(1, min((accesses+blockThreads-1)/blockThreads, most))
	return entry, blocks, blockThreads, params
}

// setOperands returns one of the addresses that the launch may use, and the bits in which the others differ.
func (p *parameter) setOperands(w *Work) (some, differing uint64) {
	from, versions := w.From, p.versions[:]
	switch w.Routine {
	case Poison:
		from = nil
	case Copy, Scale:
		from = from[:1]
	}
	if w.Select == 0 || w.Routine == Poison {
		versions = versions[:1]
	}
	p.selector = uint64(w.Select)
	p.sources = uint64(len(from))
	some = uint64(w.To[0])
	use := func(address uintptr) uint64 {
		if address != 0 {
			differing |= uint64(address) ^ some
		}
		return uint64(address)
	}
	for v := range versions {
		versions[v].to = use(w.To[v])
		versions[v].out = use(w.Out[v])
		for i := range from {
			versions[v].from[i] = use(from[i][v])
		}
	}
	return some, differing
}

func (p *parameter) setWeights(w *Work) {
	defer fpmode.Default().Restore()
	f := formats[partOf(w.Type)]
	_, exp := math.Frexp(w.Divisor)
	divisor, scales := w.Divisor, [2]float64{1, math.Ldexp(1, -exp-1)}
	p.largest = f.computed(f.largest)
	if w.Routine == Scale { // a Mean of one source that may be infinite
		divisor, scales = 1, [2]float64{1, 1}
		p.largest = f.computed(math.Inf(1))
	}
	for pass, scale := range scales {
		p.passes[pass].divisor = f.computed(divisor * scale)
		for i := range p.sources {
			weight := scale
			if w.Weights != nil {
				weight *= w.Weights[i]
			}
			p.passes[pass].weights[i] = f.computed(weight)
		}
	}
}

// partOf returns the type of a complex type's halves, and any other type unchanged.
func partOf(t reduce.Type) reduce.Type {
	switch t {
	case reduce.Complex64:
		return reduce.Float32
	case reduce.Complex128:
		return reduce.Float64
	}
	return t
}
