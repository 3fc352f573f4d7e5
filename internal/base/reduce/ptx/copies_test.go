package ptx_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"
	"testing"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
)

const (
	guardBytes = 32
	imageAt    = 0x7f12_0000_0000 - 256 // so that addresses carry into their upper halves
	blockBytes = 512 * 16               // what one block moves with a vector for each thread
)

var module = sync.OnceValue(ptx.Module)

// A rig launches work on an image of memory, in which operands lie between guard bytes.
type rig struct {
	*testing.T
	machine  *machine
	launcher ptx.Launcher
	image    []byte
	operands [][2]int // where each starts and ends
}

func newRig(t *testing.T) *rig { return &rig{T: t, machine: newMachine(module())} }

func (r *rig) intN(n int) int { return r.machine.random.IntN(n) }

func (r *rig) noise(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(r.machine.random.Uint32())
	}
	return data
}

// add places an operand so many bytes past an aligned address.
func (r *rig) add(shift int, data []byte) uintptr {
	r.image = append(r.image, r.noise(guardBytes+-len(r.image)&15+shift)...)
	at := len(r.image)
	r.operands = append(r.operands, [2]int{at, at + len(data)})
	r.image = append(append(r.image, data...), r.noise(guardBytes)...)
	return uintptr(imageAt + uint64(at))
}

func (r *rig) at(address uintptr) []byte { return r.image[uint64(address)-imageAt:] }

// A word is what a Select holds.
type word int64

const noSelect word = -1

var words = []word{noSelect, 0, 1, 2, 1 << 31}

func (r *rig) addSelect(w word) uintptr {
	if w == noSelect {
		return 0
	}
	return r.add(4*r.intN(4), binary.LittleEndian.AppendUint32(nil, uint32(w)))
}

// check runs the kernel on a copy of the image, and onCPU on the image, which it then
// empties. It returns how many blocks ran.
func (r *rig) check(w *ptx.Work, multiprocessors int, onCPU func()) int {
	r.Helper()
	got := slices.Clone(r.image)
	var memory []span
	for _, o := range r.operands {
		memory = append(memory, span{address: imageAt + uint64(o[0]), data: got[o[0]:o[1]]})
	}
	entry, blocks, threads, params := r.launcher.Prepare(w, multiprocessors)
	name := ptx.Entries()[entry]
	if err := r.machine.launch(name, blocks, threads, params, memory); err != nil {
		r.Fatalf("%v; %+v", err, *w)
	}
	if bytes.Equal(got, r.image) {
		name += ", which changed nothing"
	}
	onCPU()
	for i, want := range r.image {
		if got[i] != want {
			r.Fatalf("%s: byte %d starts %x, want %x; operands at %v; %+v", name, i, got[i:i+1], r.image[i:i+1], r.operands, *w)
		}
	}
	r.image, r.operands = r.image[:0], nil
	return blocks
}

// listed copies size bytes, in a launch for up to most.
func (r *rig) listed(toShift, fromShift, size, most int, selected word) int {
	r.Helper()
	to, from := r.add(toShift, r.noise(size)), r.add(fromShift, r.noise(size))
	listing, err := binary.Append(nil, binary.LittleEndian, ptx.Listing{To: uint64(to), From: uint64(from), Bytes: uint64(size)})
	if err != nil {
		r.Fatal(err)
	}
	w := ptx.Work{Routine: ptx.Listed, Bytes: most, From: []ptx.Operand{{r.add(0, listing)}}, Select: r.addSelect(selected)}
	return r.check(&w, 1, func() {
		if selected <= 1 {
			copy(r.at(to), r.at(from)[:size])
		}
	})
}

func TestListedCopiesAtEveryAlignment(t *testing.T) {
	r := newRig(t)
	for shifts := range 16 * 16 {
		r.listed(shifts/16, shifts%16, 17+r.intN(64), 100, words[r.intN(3)])
	}
}

func TestListedCopiesEveryLength(t *testing.T) {
	r := newRig(t)
	for _, width := range []int{16, 4, 1} {
		for size := range 36 {
			r.listed(width%16, 0, size, size, noSelect)
		}
		// The launch's Bytes sets only the grid, so a small one makes threads go round their loops.
		for _, blocks := range []int{1, 3} {
			stride := blocks * 512 * width
			for _, size := range []int{stride - 1, stride, stride + 1, stride + width, 2*stride + 23} {
				if n := r.listed(0, width%16, size, (blocks-1)*blockBytes, 0); n != blocks {
					t.Fatalf("%d blocks ran, want %d", n, blocks)
				}
			}
		}
	}
	const long = 17*blockBytes + 23
	if n := r.listed(0, 0, long, long, 1); n*blockBytes >= long {
		t.Errorf("%d blocks ran, and none went round its loop", n)
	}
}

func TestListedFollowsItsSelect(t *testing.T) {
	r := newRig(t)
	for _, selected := range words {
		for _, size := range []int{0, 23, 2*blockBytes + 23} {
			r.listed(0, 0, size, 3*blockBytes, selected)
		}
	}
}

// TestBlocksSeeTheSelectOfTheirOwnLaunch changes words whose last values the blocks' shared slot still holds.
func TestBlocksSeeTheSelectOfTheirOwnLaunch(t *testing.T) {
	r := newRig(t)
	for range 40 {
		r.listed(1, 0, 4*512, 3*blockBytes, word(2*r.intN(2)))
	}
}

// both returns an operand with two versions.
func (r *rig) both(shift, size int) ptx.Operand {
	return ptx.Operand{r.add(shift, r.noise(size)), r.add(shift, r.noise(size))}
}

func (r *rig) copyOrPoison(routine ptx.Routine, toShift, fromShift, size int, selected word) {
	r.Helper()
	w := ptx.Work{Routine: routine, Bytes: size, To: r.both(toShift, size), From: []ptx.Operand{r.both(fromShift, size)}, Select: r.addSelect(selected)}
	if r.intN(2) == 0 {
		w.Out = r.both(toShift, size)
	}
	r.check(&w, 2, func() {
		var data []byte
		version := 0
		switch {
		case routine == ptx.Poison && selected != 0:
			data = bytes.Repeat([]byte{0xff}, size)
		case routine == ptx.Copy && selected <= 1:
			version = int(max(selected, 0))
			data = r.at(w.From[0][version])[:size]
		}
		copy(r.at(w.To[version]), data)
		if w.Out[version] != 0 {
			copy(r.at(w.Out[version]), data)
		}
	})
}

func TestCopyAndPoison(t *testing.T) {
	r := newRig(t)
	for _, routine := range []ptx.Routine{ptx.Copy, ptx.Poison} {
		for shift := range 16 {
			for _, size := range []int{0, 1, 8 * r.intN(20), r.intN(160)} {
				r.copyOrPoison(routine, shift, shift, size, noSelect)
				r.copyOrPoison(routine, shift, 0, size, noSelect)
			}
		}
		for _, selected := range words {
			r.copyOrPoison(routine, 3, 3, 2*blockBytes+23, selected)
			r.copyOrPoison(routine, 0, 1, 1100, selected)
		}
		r.copyOrPoison(routine, 1, 1, 9*blockBytes+23, 1)
	}
}
