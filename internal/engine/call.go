package engine

import (
	"fmt"
	"strings"
	"unsafe"

	"github.com/weftccl/weft/internal/reduce"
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

// Signature is what the ranks of a collective must agree on.
type Signature struct {
	Count int   // elements in one segment
	Root  int32 // or the peer of a Send or Recv
	Kind  Kind
	Type  reduce.Type
	Op    reduce.Op
}

func (s Signature) String() string {
	c := sched.Collective(s.Kind)
	switch {
	case c == sched.Barrier || s.Kind == Split:
		return s.Kind.String()
	case s.Kind == AllToAllV:
		return fmt.Sprintf("%v(%v)", s.Kind, s.Type)
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%v(%d x %v", s.Kind, s.Count, s.Type)
	if c.Reduces() {
		fmt.Fprintf(&text, ", %v", s.Op)
	}
	switch {
	case c.Rooted():
		fmt.Fprintf(&text, ", root %d", s.Root)
	case s.Kind == Send:
		fmt.Fprintf(&text, ", to rank %d", s.Root)
	case s.Kind == Recv:
		fmt.Fprintf(&text, ", from rank %d", s.Root)
	}
	return text.String() + ")"
}

func (s Signature) bytes() int { return s.Count * s.Type.Size() }

func (s Signature) hash() uint64 {
	return stir(stir(uint64(s.Count)) ^ uint64(s.Root)<<32 ^ uint64(s.Kind)<<16 ^ uint64(s.Type)<<8 ^ uint64(s.Op))
}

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

// Bytes returns the memory of v, whose elements are of the given size.
func (v Vector) Bytes(elemSize int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(v))), len(v)*elemSize)
}
