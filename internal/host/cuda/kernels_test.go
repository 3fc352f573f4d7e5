package cuda_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
)

// A kernelRig adds room for operands to a rig: as much on the device as pinned.
type kernelRig struct {
	*rig
	host           []byte
	pinned, device uintptr
}

func newKernelRig(tb testing.TB, size int) *kernelRig {
	if !testgpu.Real() {
		tb.Skip("needs a GPU, and TESTGPU=real")
	}
	return newRoomyRig(tb, size)
}

// newRoomyRig may be on the stand-in, which does not execute PTX.
func newRoomyRig(tb testing.TB, size int) *kernelRig {
	r := &kernelRig{rig: newRig(tb)}
	var err error
	r.host, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	r.must(err)
	r.pinned, err = r.Pin(r.host)
	r.must(err)
	tb.Cleanup(func() { r.must(errors.Join(r.Unpin(r.host), unix.Munmap(r.host))) })
	r.device = r.app.Alloc(size)
	return r
}

func (r *kernelRig) copy(dst, src uintptr, size int) { r.must(r.Copy(r.s, dst, 0, src, 0, size, 1)) }
func (r *kernelRig) launch(w *ptx.Work)              { r.must(r.Launch(r.s, w)) }
func (r *kernelRig) wait()                           { r.must(r.Synchronize(r.s)) }

// A trial is work on an image of memory. Its addresses are offsets in that, and its Select word is at selectAt.
type trial struct {
	ptx.Work
	image  []byte
	onHost bool
}

const (
	selectAt   = 4
	guardBytes = 64
)

// add appends an operand, so many bytes past an aligned address, and guard bytes.
func (c *trial) add(shift int, data []byte) uintptr {
	c.image = append(c.image, bytes.Repeat([]byte{0xa5}, guardBytes+-len(c.image)&15+shift)...)
	at := len(c.image)
	c.image = append(c.image, data[:c.Bytes]...)
	c.image = append(c.image, bytes.Repeat([]byte{0x5a}, guardBytes)...)
	return uintptr(at)
}

// onCPU does the work in the image.
func (c *trial) onCPU() {
	var word uint32
	if c.Select != 0 {
		word = binary.LittleEndian.Uint32(c.image[c.Select:])
	}
	if c.Routine == ptx.Poison {
		for _, at := range []uintptr{c.To[0], c.Out[0]} {
			if at != 0 && (c.Select == 0 || word != 0) {
				copy(c.image[at:], bytes.Repeat([]byte{0xff}, c.Bytes))
			}
		}
		return
	}
	if word > 1 {
		return
	}
	pointer := func(o ptx.Operand) unsafe.Pointer {
		if o[word] == 0 {
			return nil
		}
		return unsafe.Pointer(&c.image[o[word]])
	}
	var from []unsafe.Pointer
	for _, o := range c.From {
		from = append(from, pointer(o))
	}
	to, out := pointer(c.To), pointer(c.Out)
	switch c.Routine {
	case ptx.Copy:
		reduce.CopyTee(to, out, from[0], c.Bytes, false)
	case ptx.Fold:
		reduce.For(c.Type, c.Op).Fold(to, out, from, c.Bytes, false)
	case ptx.Mean:
		reduce.For(c.Type, reduce.Sum).Mean(to, out, from, c.Weights, c.Divisor, c.Bytes, false)
	case ptx.Scale:
		new(reduce.Scaler).Scale(c.Type, to, from[0], c.Weights[0], c.Bytes)
		reduce.CopyTee(to, out, to, c.Bytes, false)
	}
}

// agrees reports whether the GPU leaves the whole image as the CPU does.
func (r *kernelRig) agrees(what string, c *trial) bool {
	base := r.device
	if c.onHost {
		base = r.pinned
	}
	place := func(o ptx.Operand) ptx.Operand {
		for v := range o {
			if o[v] != 0 {
				o[v] += base
			}
		}
		return o
	}
	w := c.Work
	w.To, w.Out = place(w.To), place(w.Out)
	w.From = nil
	for _, o := range c.From {
		w.From = append(w.From, place(o))
	}
	if w.Select != 0 {
		w.Select += r.pinned
	}
	got := r.host[:len(c.image)]
	copy(got, c.image)
	if c.onHost {
		r.launch(&w)
	} else {
		r.copy(r.device, r.pinned, len(got))
		r.launch(&w)
		r.copy(r.pinned, r.device, len(got))
	}
	c.onCPU()
	r.wait()
	if bytes.Equal(got, c.image) {
		return true
	}
	at := 0
	for got[at] == c.image[at] {
		at++
	}
	size := c.Type.Size()
	offset := (at - int(c.To[0])) / size * size
	var sources [][]byte
	if offset >= 0 && offset < c.Bytes {
		at = int(c.To[0]) + offset
		for _, o := range c.From {
			sources = append(sources, c.image[int(o[0])+offset:][:size])
		}
	}
	r.Errorf("%s: byte %d starts %x, want %x from %x; on the host: %t; %+v", what, at, got[at:][:size], c.image[at:][:size], sources, c.onHost, c.Work)
	return false
}

// samples makes the bits of one type, or of the parts of a complex one.
type samples struct {
	*rand.Rand
	size, fraction int
	edges          []uint64
}

func newSamples(t reduce.Type) *samples {
	s := &samples{Rand: rand.New(rand.NewPCG(uint64(t), 1)), size: t.Size()}
	if t == reduce.Complex64 || t == reduce.Complex128 {
		s.size /= 2
	}
	s.fraction = map[int]int{1: 3, 2: 10, 4: 23, 8: 52}[s.size]
	switch t {
	case reduce.BFloat16:
		s.fraction = 7
	case reduce.Float8E5M2:
		s.fraction = 2
	}
	// Read as integers, these include 0, 1, -1 and both limits.
	bias := s.bias()
	for _, exponent := range []uint64{0, 1, bias / 2, bias - 1, bias, bias + 1, bias + uint64(s.fraction) + 1, 2 * bias, 2*bias + 1} {
		for _, fraction := range []uint64{0, 1, 1 << (s.fraction - 1), 1<<s.fraction - 2, 1<<s.fraction - 1} {
			bits := exponent<<s.fraction | fraction
			s.edges = append(s.edges, bits, bits|1<<(8*s.size-1))
		}
	}
	return s
}

func (s *samples) bias() uint64 { return 1<<(8*s.size-2-s.fraction) - 1 }

// wild is anything, and often an edge.
func (s *samples) wild(int) uint64 {
	if s.IntN(2) == 0 {
		return s.edges[s.IntN(len(s.edges))]
	}
	return s.Uint64()
}

// tame is nearly always about 1, so that results need rounding and few overflow.
func (s *samples) tame(i int) uint64 {
	if s.IntN(1000) == 0 {
		return s.wild(i)
	}
	return s.Uint64N(2)<<(8*s.size-1) | (s.bias()-2)<<s.fraction + s.Uint64N(4<<s.fraction)
}

func (s *samples) fill(count int, value func(i int) uint64) []byte {
	data := make([]byte, count*s.size+8)
	for i := range count {
		binary.LittleEndian.PutUint64(data[i*s.size:], value(i))
	}
	return data[:count*s.size]
}

// pairs returns operands in which every edge meets every other. For 8 bits
// every value meets every other, and for 16 every value meets every edge.
func (s *samples) pairs() (a, b []byte) {
	left, right := s.edges, s.edges
	if s.size <= 2 {
		left = nil
		for v := range uint64(1) << (8 * s.size) {
			left = append(left, v)
		}
	}
	if s.size == 1 {
		right = left
	}
	n := len(left) * len(right)
	return s.fill(n, func(i int) uint64 { return left[i%len(left)] }), s.fill(n, func(i int) uint64 { return right[i/len(left)] })
}

// start returns a trial of so many bytes, with random weights for so many sources.
func (s *samples) start(w ptx.Work, size, sources int) *trial {
	w.Bytes = size
	switch w.Routine {
	case ptx.Scale:
		w.Weights = []float64{[]float64{1.0 / 3, 0.125, -7.3, 1, 0, 1e-41, 1e30, 1e300, math.NaN()}[s.IntN(9)]}
	case ptx.Mean:
		w.Divisor = float64(sources)
		if s.IntN(2) == 0 {
			w.Divisor = float64(s.IntN(2))
			for i := range sources {
				w.Weights = append(w.Weights, math.Ldexp(1, s.IntN(8)-2))
				w.Divisor += w.Weights[i]
			}
		}
	}
	return &trial{Work: w}
}

// sourcesFor cuts a number of sources down to what a routine takes.
func sourcesFor(routine ptx.Routine, n int) int {
	switch routine {
	case ptx.Poison:
		return 0
	case ptx.Copy, ptx.Scale:
		return 1
	}
	return n
}

// plain returns a trial on the whole of some operands, which are aligned unless skew is not 0.
func (s *samples) plain(w ptx.Work, skew int, operands ...[]byte) *trial {
	n := sourcesFor(w.Routine, len(operands))
	c := s.start(w, len(operands[0]), n)
	c.To[0] = c.add(skew*s.size, operands[1])
	for _, data := range operands[:n] {
		c.From = append(c.From, ptx.Operand{c.add(0, data)})
	}
	return c
}

// varied returns a short trial with random alignment, aliasing, memory and Select.
func (s *samples) varied(w ptx.Work, sources int, pool []byte) *trial {
	n := sourcesFor(w.Routine, sources)
	c := s.start(w, w.Type.Size()*s.IntN(1<<s.IntN(13)+1), n)
	c.onHost = s.IntN(4) == 0
	alike, shift := s.IntN(3) > 0, s.IntN(2)*s.IntN(16)
	step := s.size << s.IntN(4)
	operand := func() (o ptx.Operand) {
		for v := range o {
			if !alike {
				shift = s.IntN(16) / step * step
			}
			o[v] = c.add(shift/s.size*s.size, pool[s.IntN(len(pool)-c.Bytes)/s.size*s.size:])
		}
		return o
	}
	for range n {
		c.From = append(c.From, operand())
	}
	c.To = operand()
	if n > 0 && s.IntN(2) == 0 {
		c.To = c.From[s.IntN(n)]
	}
	outs := []ptx.Operand{{}, c.To, operand(), {0, operand()[1]}}
	c.Out = append(outs, c.From...)[s.IntN(len(outs)+min(n, 2))]
	if s.IntN(2) == 0 {
		c.Select = selectAt
		binary.LittleEndian.PutUint32(c.image[selectAt:], []uint32{0, 0, 1, 1, 1, 2, 1 << 31}[s.IntN(7)])
	}
	return c
}

func routinesOf(t reduce.Type) map[string]ptx.Work {
	all := map[string]ptx.Work{}
	for op := range reduce.Xor + 1 {
		if reduce.For(t, op) != nil {
			all[op.String()] = ptx.Work{Routine: ptx.Fold, Type: t, Op: op}
		}
	}
	if t.IsFloat() {
		all["mean"], all["scale"] = ptx.Work{Routine: ptx.Mean, Type: t}, ptx.Work{Routine: ptx.Scale, Type: t}
	}
	if t == reduce.Uint8 {
		all["copy"], all["poison"] = ptx.Work{Routine: ptx.Copy, Type: t}, ptx.Work{Routine: ptx.Poison, Type: t}
	}
	return all
}

func TestKernelsGiveTheCPUsBits(t *testing.T) {
	// A thread of the largest GPUs goes round its loop more than twice in so many bytes.
	const long = 11<<20 + 48
	for typ := reduce.Type(0); typ.Size() != 0; typ++ {
		t.Run(typ.String(), func(t *testing.T) {
			t.Parallel()
			r, s := newKernelRig(t, 48<<20), newSamples(typ)
			a, b := s.pairs()
			tame, wild := s.fill((long+32)/s.size, s.tame), s.fill(1<<20/s.size, s.wild)
			routines := routinesOf(typ)
			for _, name := range slices.Sorted(maps.Keys(routines)) {
				w := routines[name]
				r.agrees(name+" of pairs", s.plain(w, 0, a, b))
				r.agrees(name+" of skewed pairs", s.plain(w, 1, b, a))
				r.agrees(name+" of wild values", s.plain(w, 0, wild[:1<<18], wild[1<<18:], wild[2<<18:]))
				r.agrees(name+" of long operands", s.plain(w, 0, tame[:long], tame[16:], tame[32:]))
				for i := range 10 * ptx.MaxSources {
					if !r.agrees(name, s.varied(w, 1+i%ptx.MaxSources, [][]byte{tame, wild}[s.IntN(2)])) {
						break
					}
				}
			}
		})
	}
}

// TestListedCopiesWhatItsListingSays copies between the device and pinned memory, both ways. It runs on the stand-in too.
func TestListedCopiesWhatItsListingSays(t *testing.T) {
	const long = 300<<10 + 23 // more than twice the grid's stride
	r, s := newRoomyRig(t, 1<<20), newSamples(reduce.Uint64)
	noise := s.fill(long/8+2, func(int) uint64 { return s.Uint64() })
	listing := (*ptx.Listing)(unsafe.Pointer(r.word(1)))
	check := func(toShift, fromShift, size int, selector uintptr, word uint32) {
		c := trial{Work: ptx.Work{Bytes: size}}
		to, from := c.add(toShift, noise[1:]), c.add(fromShift, noise)
		got := r.host[:len(c.image)]
		copy(got, c.image)
		r.copy(r.device, r.pinned, len(got))
		bases := []uintptr{r.device, r.pinned}
		side := s.IntN(2)
		*listing = ptx.Listing{To: uint64(bases[side] + to), From: uint64(bases[1-side] + from), Bytes: uint64(size)}
		r.word(0).Store(word)
		r.launch(&ptx.Work{Routine: ptx.Listed, Bytes: size + s.IntN(long), From: []ptx.Operand{{r.wordAddress(1)}}, Select: selector})
		if bases[side] == r.device {
			r.copy(r.pinned, r.device, len(got))
		}
		r.wait()
		if word <= 1 {
			copy(c.image[to:], noise[:size])
		}
		if !bytes.Equal(got, c.image) {
			t.Fatalf("wrong bytes after %+v, with %d at Select %#x", *listing, word, selector)
		}
	}
	for shifts := range 16 * 16 {
		check(shifts/16, shifts%16, s.IntN(200), 0, 0)
	}
	for word := range uint32(3) {
		for _, shift := range []int{0, 4, 1} {
			for _, size := range []int{0, 23, long} {
				check(shift, 0, size, r.wordAddress(0), word)
			}
		}
	}
}

func TestKernelsReachPast4GiB(t *testing.T) {
	const size, window = 4<<30 + 4096, 8192
	r := newKernelRig(t, 1<<20)
	if r.Device().Bytes < 3*size {
		t.Skip("needs a larger GPU")
	}
	a, b := r.app.Alloc(size+window), r.app.Alloc(size+window)
	// check looks at the bytes on both sides of 4 GiB, and at the guard that follows them.
	check := func(what string, base uintptr, want byte) {
		r.copy(r.pinned, base+size-window, window+1)
		r.wait()
		if n := bytes.Count(r.host[:window], []byte{want}); n != window || r.host[window] != 0 {
			t.Errorf("%s: %d of the last %d bytes are %#x, and the next is %#x", what, n, window, want, r.host[window])
		}
	}
	r.copy(a+size-window, r.pinned, 2*window)
	r.copy(b+size-window, r.pinned, 2*window)
	r.launch(&ptx.Work{Routine: ptx.Poison, Bytes: size, To: ptx.Operand{a}})
	check("poison", a, 0xff)
	r.launch(&ptx.Work{Routine: ptx.Fold, Type: reduce.Uint8, Bytes: size, To: ptx.Operand{a}, From: []ptx.Operand{{a}, {a}}})
	check("sum", a, 0xfe)
	r.launch(&ptx.Work{Routine: ptx.Copy, Bytes: size, To: ptx.Operand{b + 1}, From: []ptx.Operand{{a}}})
	check("skewed copy", b+1, 0xfe)
}

// TestKernelsSeeTheSelectOfTheirOwnLaunch changes the words between launches of many blocks. Two
// streams' words are so close that they share a slot, and each launch adds 1 to the version that it picks.
func TestKernelsSeeTheSelectOfTheirOwnLaunch(t *testing.T) {
	const size, launches, streams = 1 << 20, 100, 3
	r := newKernelRig(t, size)
	random := rand.New(rand.NewPCG(1, 2))
	one := r.upload(bytes.Repeat(words(1), size/4))
	var want [streams][3]uint32
	var totals [streams]ptx.Operand
	var queues [streams]cuda.Stream
	var graphs [streams]testgpu.Graph
	for i := range queues {
		totals[i] = ptx.Operand{r.upload(make([]byte, size)), r.upload(make([]byte, size))}
		queues[i] = r.app.NewStream()
	}
	for i, s := range queues {
		var err error
		graphs[i], err = r.app.Capture(s, func() error {
			var errs []error
			w := ptx.Work{Routine: ptx.Fold, Type: reduce.Uint32, Bytes: size, To: totals[i], From: []ptx.Operand{totals[i], {one, one}}, Select: r.wordAddress(i)}
			for range launches {
				word := random.Uint32N(3)
				want[i][word] += 2
				errs = append(errs, r.Signal(s, w.Select, word, 0, 0), r.Launch(s, &w))
			}
			return errors.Join(errs...)
		})
		r.must(err)
		defer r.app.Destroy(graphs[i])
	}
	for i := range 2 * streams {
		r.app.Replay(graphs[i%streams], queues[i%streams])
	}
	for i, s := range queues {
		r.must(r.app.Synchronize(s))
		for v, total := range totals[i] {
			r.holds(total, bytes.Repeat(words(want[i][v]), size/4))
		}
	}
}
