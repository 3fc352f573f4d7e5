package ptx_test

import (
	"encoding/binary"
	"math"
	"testing"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
)

// A layout describes the numbers in an element. An integer is read as a float of its size, whose edges include its own.
type layout struct{ size, fraction int }

func layoutOf(t reduce.Type) layout {
	switch t {
	case reduce.BFloat16:
		return layout{2, 7}
	case reduce.Float8E5M2:
		return layout{1, 2}
	case reduce.Complex64:
		return layoutOf(reduce.Float32)
	case reduce.Complex128:
		return layoutOf(reduce.Float64)
	}
	return layout{t.Size(), [...]int{1: 3, 2: 10, 4: 23, 8: 52}[t.Size()]}
}

func (l layout) sign() uint64 { return 1 << (8*l.size - 1) }
func (l layout) unit() uint64 { return 1 << l.fraction } // of the exponent
func (l layout) one() uint64  { return l.sign()/2 - l.unit() }

// edges are the numbers about zero, the least normal, one and infinity, and the last NaNs, with both signs.
func (l layout) edges() (all []uint64) {
	infinity := l.sign() - l.unit()
	for _, v := range []uint64{0, 1, l.unit() - 1, l.unit(), l.one() - l.unit(), l.one(), l.one() + 1, infinity - 1, infinity, infinity + 1, l.sign() - 2, l.sign() - 1} {
		all = append(all, v, v|l.sign())
	}
	return all
}

func (l layout) fill(size int, value func(i int) uint64) (data []byte) {
	for i := range size / l.size {
		data = binary.LittleEndian.AppendUint64(data, value(i))[:(i+1)*l.size]
	}
	return data
}

// compute checks work on some sources, which like its destinations lie so many bytes past an aligned address.
func (r *rig) compute(w ptx.Work, shift func() int, selected word, sources ...[]byte) {
	r.Helper()
	w.Bytes, w.Select = len(sources[0]), r.addSelect(selected)
	switch w.Routine {
	case ptx.Scale:
		sources = sources[:1]
		w.Weights = []float64{[]float64{1.0 / 3, 0.125, -7.3, 0, 1e-41, 1e30, math.NaN()}[r.intN(7)]}
	case ptx.Mean:
		w.Divisor = float64(len(sources))
		if r.intN(2) == 0 {
			w.Divisor = 0
			for i := range sources {
				w.Weights = append(w.Weights, math.Ldexp(1, r.intN(8)-2))
				w.Divisor += w.Weights[i]
			}
		}
	}
	version := bit(selected == 1)
	operand := func(data []byte) (o ptx.Operand) {
		o[version] = r.add(shift(), data)
		o[1-version] = o[version] + 1<<30 // out of bounds
		return o
	}
	for _, data := range sources {
		w.From = append(w.From, operand(data))
	}
	w.To = w.From[r.intN(len(w.From))]
	if r.intN(2) == 0 {
		w.To, w.Out = operand(r.noise(w.Bytes)), operand(r.noise(w.Bytes))
	}
	r.check(&w, 1, func() {
		if selected <= 1 {
			r.computeOnCPU(&w, version)
		}
	})
}

func (r *rig) computeOnCPU(w *ptx.Work, version uint64) {
	var from []unsafe.Pointer
	for _, o := range w.From {
		from = append(from, unsafe.Pointer(&r.at(o[version])[0]))
	}
	result := r.at(w.To[version])[:w.Bytes]
	switch to := unsafe.Pointer(&result[0]); w.Routine {
	case ptx.Fold:
		reduce.For(w.Type, w.Op).Fold(to, nil, from, w.Bytes, false)
	case ptx.Mean:
		reduce.For(w.Type, reduce.Sum).Mean(to, nil, from, w.Weights, w.Divisor, w.Bytes, false)
	case ptx.Scale:
		new(reduce.Scaler).Scale(w.Type, to, from[0], w.Weights[0], w.Bytes)
	}
	if out := w.Out[version]; out != 0 {
		copy(r.at(out), result)
	}
}

func (r *rig) computeSamples(w ptx.Work) {
	l, element := layoutOf(w.Type), w.Type.Size()
	edges := l.edges()
	n := len(edges)
	aligned := func() int { return 0 }
	skewed := func() int { return r.intN(16) / l.size * l.size }
	left := l.fill(n*n*l.size, func(i int) uint64 { return edges[i%n] })
	right := l.fill(n*n*l.size, func(i int) uint64 { return edges[i/n] })
	r.compute(w, aligned, noSelect, left, right)

	random := r.machine.random
	anyBits := func(int) uint64 { return random.Uint64() }
	anyEdge := func(int) uint64 { return edges[r.intN(n)] }
	nearOne := func(int) uint64 {
		return random.Uint64()&l.sign() | (l.one() - 2*l.unit() + random.Uint64N(4*l.unit()))
	}
	draw := func(sources, size int, value func(int) uint64) (all [][]byte) {
		for range sources {
			all = append(all, l.fill(size, value))
		}
		return all
	}
	shift := skewed()
	alike := func() int { return shift }
	r.compute(w, alike, words[r.intN(len(words))], draw(3, 100*element, nearOne)...)
	if testing.Short() {
		return
	}
	r.compute(w, skewed, noSelect, right, left)
	r.compute(w, skewed, 1, draw(ptx.MaxSources, 20*element, nearOne)...)
	for i, value := range []func(int) uint64{anyEdge, anyBits, nearOne} {
		shift = skewed()
		r.compute(w, alike, noSelect, draw(1+(i+r.intN(3))%4, (1+r.intN(300))*element, value)...)
	}
	// In so many bytes the threads of one multiprocessor go round their loop.
	r.compute(w, aligned, noSelect, draw(2, 4*blockBytes+37*element, nearOne)...)
}

func TestKernelsGiveTheCPUsBits(t *testing.T) {
	for typ := reduce.Type(0); typ.Size() != 0; typ++ {
		t.Run(typ.String(), func(t *testing.T) {
			r := newRig(t)
			for op := range reduce.Xor + 1 {
				if reduce.For(typ, op) != nil {
					r.computeSamples(ptx.Work{Routine: ptx.Fold, Type: typ, Op: op})
				}
			}
			if typ.IsFloat() {
				r.computeSamples(ptx.Work{Routine: ptx.Mean, Type: typ})
				r.computeSamples(ptx.Work{Routine: ptx.Scale, Type: typ})
			}
		})
	}
}
