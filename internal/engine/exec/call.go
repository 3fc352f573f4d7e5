package exec

import (
	"fmt"
	"strings"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/sched"
)

// Kind is a kind of call: a sched.Collective, or one of the following.
type Kind uint8

// The calls that have no algorithms of their own.
const (
	AllToAllV Kind = sched.Collectives + iota
	AllGatherV
	ReduceScatterV
	GatherV
	ScatterV
	Send
	Recv
	SendTagged
	RecvTagged
	Split // an allgather that matches only another Split
	Grow  // likewise
	Batch // runs as the calls that it holds
)

func (k Kind) String() string {
	switch {
	case k < AllToAllV:
		return sched.Collective(k).String()
	case k <= Batch:
		return [...]string{
			"AllToAllV", "AllGatherV", "ReduceScatterV", "GatherV", "ScatterV",
			"Send", "Recv", "SendTagged", "RecvTagged", "Split", "Grow", "Batch",
		}[k-AllToAllV]
	}
	return fmt.Sprintf("Kind(%d)", k)
}

// Uneven reports whether k's blocks have lengths of their own.
func (k Kind) Uneven() bool { return AllToAllV <= k && k <= ScatterV }

// collective returns the one whose schedules run k.
func (k Kind) collective() sched.Collective {
	switch {
	case k.Uneven():
		return [...]sched.Collective{sched.AllToAll, sched.AllGather, sched.ReduceScatter, sched.Gather, sched.Scatter}[k-AllToAllV]
	case k == Split || k == Grow:
		return sched.AllGather
	}
	return sched.Collective(k)
}

// PointToPoint reports whether k is a send or a receive.
func (k Kind) PointToPoint() bool { return Send <= k && k <= RecvTagged }

// Receives reports whether k is a receive.
func (k Kind) Receives() bool { return k == Recv || k == RecvTagged }

const (
	// Any matches all, as a receive's peer or tag.
	Any = control.AnyRank

	plainTag = -2 // of a Send or Recv
)

// Signature is what the ranks of a collective must agree on. It is two words,
// so that it travels in registers and compares in two instructions.
type Signature struct {
	Count  int // elements in one block; 0 if they are uneven
	packed uint64
}

// Sign makes a signature. For a Send or Recv, root is the peer.
func Sign(kind Kind, elem reduce.Type, op reduce.Op, root, count int) Signature {
	return Signature{count, uint64(root)<<32 | uint64(op)<<16 | uint64(elem)<<8 | uint64(kind)}
}

func (s Signature) Kind() Kind        { return Kind(s.packed) }
func (s Signature) Root() int         { return int(int32(s.packed >> 32)) }
func (s Signature) elem() reduce.Type { return reduce.Type(s.packed >> 8) }
func (s Signature) op() reduce.Op     { return reduce.Op(s.packed >> 16) }
func (s Signature) bytes() int        { return s.Count * s.elem().Size() }
func (s Signature) hash() uint64      { return Mix(Mix(uint64(s.Count)) ^ s.packed) }

func (s Signature) String() string {
	c := s.Kind().collective()
	switch {
	case c == sched.Barrier || s.Kind() == Split || s.Kind() == Grow:
		return s.Kind().String()
	case s.Kind() == Batch:
		return fmt.Sprintf("Batch(%d calls)", s.Count)
	}
	var text strings.Builder
	if s.Kind().Uneven() {
		fmt.Fprintf(&text, "%v(%v", s.Kind(), s.elem())
	} else {
		fmt.Fprintf(&text, "%v(%d x %v", s.Kind(), s.Count, s.elem())
	}
	if c.Reduces() {
		fmt.Fprintf(&text, ", %v", s.op())
	}
	switch {
	case c.Rooted():
		fmt.Fprintf(&text, ", root %d", s.Root())
	case s.Root() == Any:
		text.WriteString(", from any rank")
	case s.Kind() == Send || s.Kind() == SendTagged:
		fmt.Fprintf(&text, ", to rank %d", s.Root())
	case s.Kind().Receives():
		fmt.Fprintf(&text, ", from rank %d", s.Root())
	}
	return text.String() + ")"
}

// withTag describes a send or a receive.
func (s Signature) withTag(tag int32) string {
	text := strings.TrimSuffix(s.String(), ")")
	switch tag {
	case plainTag:
		return text + ")"
	case Any:
		return text + ", any tag)"
	}
	return fmt.Sprintf("%s, tag %d)", text, tag)
}

// Mix is a one-to-one hash of x, so that a digest never loses a difference.
func Mix(x uint64) uint64 {
	x = (x + 1) * 0x9e3779b97f4a7c15
	return x ^ x>>29
}

// Call is a call whose arguments have been checked.
type Call struct {
	Signature

	// Dst and Src hold as many blocks as the call needs. In an uneven call, one that
	// has a block for each rank points to a []byte for each, and the other holds Own bytes.
	Dst, Src unsafe.Pointer
	Own      int
	InPlace  bool

	Scaled bool // Src is first multiplied by Scale
	Scale  float64

	Timeout time.Duration // 0 for the communicator's

	Tag    int32
	Status *Status // if not nil, a RecvTagged that succeeds writes it

	// One on GPU buffers has a task, or if it is a send or a receive, a window.
	task   *task
	window *device.Window
}

func (c *Call) wireTag() int32 {
	if c.Kind() < SendTagged {
		return plainTag
	}
	return c.Tag
}

// exactStatus is that of a receive whose message had its peer, tag and length.
func (c *Call) exactStatus() Status {
	if c.Kind() == Recv {
		return Status{}
	}
	return Status{Rank: c.Root(), Tag: int(c.Tag), Count: c.Count}
}

// buffer returns the memory of a send or a receive.
func (c *Call) buffer() []byte {
	if c.Kind().Receives() {
		return unsafe.Slice((*byte)(c.Dst), c.bytes())
	}
	return unsafe.Slice((*byte)(c.Src), c.bytes())
}
