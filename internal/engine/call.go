package engine

import (
	"fmt"
	"strings"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/sched"
)

// Kind is a kind of call: a sched.Collective, or one of the following.
type Kind uint8

// The calls that have no schedule of their own.
const (
	AllToAllV Kind = sched.Collectives + iota
	Split
	Send
	Recv
)

func (k Kind) String() string {
	if k < AllToAllV {
		return sched.Collective(k).String()
	}
	return [...]string{"AllToAllV", "Split", "Send", "Recv"}[k-AllToAllV]
}

// Signature is what the ranks of a collective must agree on. It is two words,
// so that it travels in registers and compares in two instructions.
type Signature struct {
	Count  int // elements in one segment
	packed uint64
}

// Sign makes a signature. For a Send or Recv, root is the peer.
func Sign(kind Kind, elem reduce.Type, op reduce.Op, root, count int) Signature {
	return Signature{count, uint64(root)<<32 | uint64(op)<<16 | uint64(elem)<<8 | uint64(kind)}
}

func (s Signature) kind() Kind        { return Kind(s.packed) }
func (s Signature) elem() reduce.Type { return reduce.Type(s.packed >> 8) }
func (s Signature) op() reduce.Op     { return reduce.Op(s.packed >> 16) }
func (s Signature) root() int         { return int(s.packed >> 32) }

func (s Signature) String() string {
	c := sched.Collective(s.kind())
	switch {
	case c == sched.Barrier || s.kind() == Split:
		return s.kind().String()
	case s.kind() == AllToAllV:
		return fmt.Sprintf("%v(%v)", s.kind(), s.elem())
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%v(%d x %v", s.kind(), s.Count, s.elem())
	if c.Reduces() {
		fmt.Fprintf(&text, ", %v", s.op())
	}
	switch {
	case c.Rooted():
		fmt.Fprintf(&text, ", root %d", s.root())
	case s.kind() == Send:
		fmt.Fprintf(&text, ", to rank %d", s.root())
	case s.kind() == Recv:
		fmt.Fprintf(&text, ", from rank %d", s.root())
	}
	return text.String() + ")"
}

func (s Signature) bytes() int { return s.Count * s.elem().Size() }

func (s Signature) hash() uint64 { return stir(stir(uint64(s.Count)) ^ s.packed) }

// stir scrambles x without losing any of it.
func stir(x uint64) uint64 {
	x = (x + 1) * 0x9e3779b97f4a7c15
	return x ^ x>>29
}

// Call is a call whose arguments have been checked.
type Call struct {
	Signature

	// Dst and Src hold as many segments as the collective needs. A broadcast,
	// a Send and a Recv use Dst. In an AllToAllV they point to a Vector for
	// each rank.
	Dst, Src unsafe.Pointer
	InPlace  bool
}

// Vector is a slice of the call's element type.
type Vector []struct{}

// bytes returns the memory of v, whose elements are of the given size.
func (v Vector) bytes(elemSize int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(v))), len(v)*elemSize)
}
