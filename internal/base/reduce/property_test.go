package reduce

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/fpmode"
)

// eachISA runs f with every instruction set of this processor.
func eachISA(t *testing.T, f func(t *testing.T, set *isa)) {
	t.Helper()
	for _, set := range usable() {
		t.Run(set.name, func(t *testing.T) { f(t, set) })
	}
}

func eachKernel(f func(typ Type, op Op)) {
	for typ := range Type(numTypes) {
		for op := range Op(numOps) {
			if For(typ, op) != nil {
				f(typ, op)
			}
		}
	}
}

var fractionBits = map[Type]int{Float16: 10, BFloat16: 7, Float32: 23, Float64: 52, Float8E4M3: 3, Float8E5M2: 2}

// element draws bits that are, one time in rarity, an edge of the type: zero,
// subnormal, largest, infinite or NaN, of either sign.
func element(r *rand.Rand, typ Type, rarity int) uint64 {
	bits := r.Uint64()
	edge := r.IntN(rarity) == 0
	sign := uint64(1) << (8*typ.Size() - 1)
	if !typ.IsFloat() {
		if edge {
			return []uint64{0, 1, sign - 1, sign, math.MaxUint64}[r.IntN(5)]
		}
		return bits | bits>>63 // odd more often, or long products would all be 0
	}
	step := uint64(1) << fractionBits[typ]
	inf, fraction := sign-step, bits&(step-1)
	if !edge {
		one := inf >> 1 &^ (step - 1)
		return bits&sign | (one + r.Uint64N(8)*step - 4*step) | fraction
	}
	edges := []uint64{0, 0, 1, fraction, step, inf - 1, inf - 1, inf - step + fraction, inf, inf + 1, inf | fraction, bits}
	return bits&sign | edges[r.IntN(len(edges))]
}

// partOf returns the type of a complex number's parts, or else typ.
func partOf(typ Type) Type {
	if typ == Complex64 || typ == Complex128 {
		return Float32 + typ - Complex64
	}
	return typ
}

// A trial is one call, on buffers that are offsets in one arena.
type trial struct {
	typ      Type
	op       Op
	form     string
	bytes    int
	dst, out int // out may be -1
	srcs     []int
	stream   bool
	weights  []float64
	divisor  float64
	before   []byte
}

func newTrial(r *rand.Rand, typ Type, op Op, form string, size int) *trial {
	c := &trial{typ: typ, op: op, form: form, bytes: size, stream: r.IntN(2) == 0}
	sources := 2
	if form == "Fold" || form == "Mean" {
		sources = []int{1, 2, 3, 3, 4, 5, 17}[r.IntN(7)]
	}
	stride := (size/cacheLine + 3) * cacheLine
	c.before = bytes.Repeat([]byte{0xa5}, (sources+2)*stride)
	slot := func(i int) int {
		if r.IntN(4) == 0 {
			return i*stride + r.IntN(cacheLine)
		}
		return i*stride + r.IntN(cacheLine)&^(typ.Size()-1)
	}
	rarity := []int{1, 3, 300}[r.IntN(3)]
	for i := range sources {
		at := slot(i)
		c.srcs = append(c.srcs, at)
		part := partOf(typ)
		for end := at + size; at < end; at += part.Size() {
			var e [8]byte
			binary.LittleEndian.PutUint64(e[:], element(r, part, rarity))
			copy(c.before[at:], e[:part.Size()])
		}
		c.weights = append(c.weights, float64(int(1)<<r.IntN(6))/8)
	}
	c.dst = []int{slot(sources), c.srcs[r.IntN(sources)]}[r.IntN(2)]
	c.out = []int{slot(sources + 1), slot(sources + 1), c.srcs[r.IntN(sources)], c.dst, -1}[r.IntN(5)]
	if form == "Spread" && r.IntN(2) == 0 {
		c.out = (sources+1)*stride + c.dst%cacheLine // aligned alike
	}
	for _, w := range c.weights {
		c.divisor += w * 0.99
	}
	if r.IntN(2) == 0 {
		c.weights = nil
		c.divisor = float64(sources)
	}
	return c
}

// run returns the whole arena after the call, so that stray stores show too.
func (c *trial) run(set *isa) []byte {
	room := make([]byte, len(c.before)+cacheLine)
	arena := room[-uintptr(unsafe.Pointer(&room[0]))%cacheLine:][:len(c.before)]
	copy(arena, c.before)
	c.call(set, arena)
	return arena
}

func (c *trial) call(set *isa, arena []byte) {
	dst := unsafe.Pointer(&arena[c.dst])
	var out unsafe.Pointer
	if c.out >= 0 {
		out = unsafe.Pointer(&arena[c.out])
	}
	var srcs []unsafe.Pointer
	for _, at := range c.srcs {
		srcs = append(srcs, unsafe.Pointer(&arena[at]))
	}
	defer func(was *isa) { best = was }(best)
	best = set
	switch k := For(c.typ, c.op); c.form {
	case "Pair":
		k.Pair(dst, srcs[0], srcs[1], c.bytes)
	case "Tee":
		k.Tee(dst, out, srcs[0], srcs[1], c.bytes, c.stream)
	case "Spread":
		k.Spread(dst, out, srcs[0], srcs[1], c.bytes)
	case "Fold":
		k.Fold(dst, out, srcs, c.bytes, c.stream)
	case "CopyOnce":
		CopyOnce(dst, srcs[0], c.bytes)
	case "Mean":
		k.Mean(dst, out, srcs, c.weights, c.divisor, c.bytes, c.stream)
	case "Scale":
		new(Scaler).Scale(c.typ, dst, srcs[0], 1.0/3, c.bytes)
	}
}

func (c *trial) String() string {
	return fmt.Sprintf("%s %v %v of %d bytes, dst %d, out %d, srcs %v, stream %v, weights %v",
		c.form, c.typ, c.op, c.bytes, c.dst, c.out, c.srcs, c.stream, c.weights)
}

func forms(op Op) []string {
	if op == Avg {
		return []string{"Mean", "Scale"}
	}
	return []string{"Pair", "Tee", "Spread", "Fold"}
}

func TestAssemblyMatchesPortableGo(t *testing.T) {
	sets := usable()
	reference := sets[len(sets)-1]
	sets = sets[:len(sets)-1]
	if len(sets) == 0 {
		t.Skip("no assembly for this processor")
	}
	r := rand.New(rand.NewPCG(1, 2))
	eachKernel(func(typ Type, op Op) {
		// Every length up to a head, the widest block and a tail, then longer.
		var sizes []int
		for n := 0; n <= 384; n += typ.Size() {
			if !testing.Short() || r.IntN(8) == 0 {
				sizes = append(sizes, n)
			}
		}
		for range 12 {
			sizes = append(sizes, 384+r.IntN(4096)&^(typ.Size()-1))
		}
		for _, form := range forms(op) {
			for _, size := range sizes {
				c := newTrial(r, typ, op, form, size)
				want := c.run(reference)
				for _, set := range sets {
					if at := firstDifference(c.run(set), want); at >= 0 {
						t.Errorf("%s: %v: differs at %d", set.name, c, at)
						return
					}
				}
			}
		}
	})
}

func TestFloatModeChangesNothing(t *testing.T) {
	for name, mode := range fpmode.Unusual {
		t.Run(name, func(t *testing.T) {
			eachISA(t, func(t *testing.T, set *isa) {
				r := rand.New(rand.NewPCG(3, 4))
				eachKernel(func(typ Type, op Op) {
					for _, form := range slices.Repeat(forms(op), 4) {
						c := newTrial(r, typ, op, form, length*typ.Size())
						var got []byte
						kept := fpmode.With(mode, func() { got = c.run(set) })
						if at := firstDifference(got, c.run(set)); at >= 0 || !kept {
							t.Fatalf("%v: differs at %d; mode kept: %v", c, at, kept)
						}
					}
				})
			})
		})
	}
}

func TestFloatModeChangesNoConversion(t *testing.T) {
	convert := func() (all []uint32) {
		for h := range uint32(1 << 16) {
			f := math.Float32frombits(h<<16 | h)
			all = append(all, math.Float32bits(FromFloat16(uint16(h))), math.Float32bits(FromBFloat16(uint16(h))),
				uint32(ToFloat16(f)), uint32(ToBFloat16(f)))
		}
		return all
	}
	want := convert()
	for name, mode := range fpmode.Unusual {
		fpmode.With(mode, func() { expect(t, name, slices.Equal(convert(), want), true) })
	}
}

func firstDifference(got, want []byte) int {
	for i := range want {
		if got[i] != want[i] {
			return i
		}
	}
	return -1
}

// The digest is the same on every processor, as ranks on unlike hosts need.
func TestSameBitsOnEveryHost(t *testing.T) {
	eachISA(t, func(t *testing.T, set *isa) {
		r := rand.New(rand.NewPCG(3, 4))
		digest := fnv.New64a()
		eachKernel(func(typ Type, op Op) {
			for _, form := range slices.Repeat(forms(op), 4) {
				_, _ = digest.Write(newTrial(r, typ, op, form, 1008).run(set))
			}
		})
		if got, want := digest.Sum64(), uint64(0xc8a0fd99df88a26d); got != want {
			t.Errorf("digest %#x, want %#x", got, want)
		}
	})
}

func TestEveryHalfValue(t *testing.T) {
	all := make([]uint16, 1<<16)
	got, want := slices.Clone(all), slices.Clone(all)
	for i := range all {
		all[i] = uint16(i)
	}
	r := rand.New(rand.NewPCG(5, 6))
	other := slices.Clone(all)
	r.Shuffle(len(other), func(i, j int) { other[i], other[j] = other[j], other[i] })
	eachISA(t, func(t *testing.T, set *isa) {
		for _, typ := range []Type{Float16, BFloat16} {
			for op := range Avg {
				// The operands are swapped, which must not matter.
				set.kernels[typ][op].Pair(start(got), start(all), start(other), 2<<16)
				portableKernels[typ](op).Pair(start(want), start(other), start(all), 2<<16)
				if !slices.Equal(got, want) {
					t.Errorf("%v %v differs from portable Go", typ, op)
				}
			}
		}
	})
}

// A read past either end of a source would fault here.
func TestStaysInsideItsBuffers(t *testing.T) {
	page := os.Getpagesize()
	mem, err := unix.Mmap(-1, 0, 3*page, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	arena := mem[page : 2*page]
	if err := unix.Mprotect(arena, unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	eachISA(t, func(t *testing.T, set *isa) {
		eachKernel(func(typ Type, op Op) {
			for _, form := range forms(op) {
				for size := typ.Size(); size < 400; size += 7 * typ.Size() {
					last := page - size
					c := trial{typ: typ, op: op, form: form, bytes: size, out: last, srcs: []int{0, last, 0, last}, stream: true, divisor: 4}
					c.call(set, arena)
				}
			}
		})
		if slices.Max(arena) != 0 {
			t.Error("reducing zeros gave something else")
		}
	})
}

func TestCopies(t *testing.T) {
	r := rand.New(rand.NewPCG(7, 8))
	eachISA(t, func(t *testing.T, set *isa) {
		for size := range 900 {
			if size >= 700 { // long enough to prefetch
				size += r.IntN(4096)
			}
			c := newTrial(r, Uint8, Sum, "Fold", size)
			c.srcs = c.srcs[:1]
			if c.out < 0 && size%2 == 0 {
				c.form = "CopyOnce"
			}
			want := slices.Clone(c.before)
			copy(want[c.dst:], c.before[c.srcs[0]:][:size])
			if c.out >= 0 {
				copy(want[c.out:], c.before[c.srcs[0]:][:size])
			}
			if at := firstDifference(c.run(set), want); at >= 0 {
				t.Fatalf("%v: differs at %d", c, at)
			}
		}
	})
	src, dst := newTrial(r, Uint8, Sum, "Pair", 1000).before, make([]byte, 1000)
	CopyStream(start(dst[1:]), start(src), 998)
	if !bytes.Equal(dst[1:999], src[:998]) || dst[0]|dst[999] != 0 {
		t.Error("CopyStream did not copy exactly its bytes")
	}
}
