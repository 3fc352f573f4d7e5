// Package sched holds the collective algorithms as pure schedules, with the work
// that each takes. Package plan chooses between them. Neither does I/O or
// reads a clock.
//
// A call's buffers are made of segments: one for a reduction, one for each rank in a
// gather. They are equally long unless the plan is Uneven. The executor cuts each segment into tiles and
// runs the schedule once for each tile. The schedule cuts a tile into Parts,
// and never names a byte offset, so that it serves every count.
package sched

// Collective is a kind of call.
type Collective uint8

// The collectives that have schedules.
const (
	AllReduce Collective = iota
	Reduce
	ReduceScatter
	AllGather
	AllToAll
	Broadcast
	Gather
	Scatter
	Barrier

	// Collectives is their number.
	Collectives = iota
)

func (c Collective) String() string {
	return [...]string{
		"AllReduce", "Reduce", "ReduceScatter", "AllGather", "AllToAll",
		"Broadcast", "Gather", "Scatter", "Barrier",
	}[c]
}

// Reduces reports whether c combines values with an operator.
func (c Collective) Reduces() bool { return c <= ReduceScatter }

// sums is Reduces, but counts a barrier as the allreduce that runs it.
func (c Collective) sums() bool { return c.Reduces() || c == Barrier }

// gathers reports whether c puts the ranks' segments side by side.
func (c Collective) gathers() bool { return c == AllGather || c == Gather }

// segmented reports whether c has a segment for each rank.
func (c Collective) segmented() bool { return c.rowSegments(2) > 1 }

// rowSegments returns the number of segments in the longer buffer for n ranks.
func (c Collective) rowSegments(n int) int {
	dst, src := c.Segments(n)
	return max(dst, src)
}

// Rooted reports whether c takes a root.
func (c Collective) Rooted() bool {
	return c == Reduce || c == Broadcast || c == Gather || c == Scatter
}

// Segments returns the number of segments in the two buffers for n ranks.
func (c Collective) Segments(n int) (dst, src int) {
	switch c {
	case AllGather, Gather:
		return n, 1
	case ReduceScatter, Scatter:
		return 1, n
	case AllToAll:
		return n, n
	default:
		return 1, 1
	}
}

// Space is a kind of memory that a step can name.
type Space uint8

// In the callers' buffers a Ref's Index is a segment. In the other spaces it
// is a block, which holds one part of the current tile.
const (
	None    Space = iota
	Src           // the caller's input
	Dst           // the caller's output
	PeerSrc       // the input of local rank Owner, mapped into this process
	PeerDst       // its output, likewise
	Scratch       // private to this rank and tile
	Staging       // this tile's staging buffer, from the start of local rank Owner's share
	Slot          // a few shared bytes beside the flag of local rank Owner

	// Spaces is their number.
	Spaces = iota
)

// segmented reports whether s is a caller's buffer.
func (s Space) segmented() bool { return s < Scratch }

// Ref names the memory of one operand.
type Ref struct {
	Space Space
	Owner int32
	Index int32

	// Weight is the number of ranks whose input a reduction's operand holds.
	// An average scales partial sums by it, so that they cannot overflow.
	Weight int32
}

// Action is what a step does.
type Action uint8

// Send and Recv only post a request; Await waits for it.
const (
	Send    Action = iota // From[0] to Peer, as Request
	Recv                  // from Peer into To, as Request
	Await                 // Request, which is with Peer
	Copy                  // From[0] into To and Out
	Combine               // From, left to right, into To and Out
	Post                  // raise this rank's flag in the shared region to Phase
	Wait                  // until LocalRank's flag reaches Phase
)

// Step is one instruction for one rank.
type Step struct {
	Action Action

	// Lag pipelines tiles: in iteration i the step works on tile i-Lag.
	Lag int32

	Peer, Request    int32 // of a message; Peer is a rank
	Channel          int32 // of a message, or NoChannel; both ends give the same
	LocalRank, Phase int32 // of a flag

	// The step covers parts Lo to Hi-1. Outside the caller's buffers it may go
	// on over Extra more blocks.
	Lo, Hi, Extra int32

	// Segment is, in an uneven plan, the one whose length gives those of the parts.
	Segment int32

	// Either destination may be None. No later step reads Out, so it may be
	// written past the cache.
	To, Out Ref
	From    []Ref
}

// Schedule is what one rank does in each iteration of a call.
type Schedule struct {
	Steps []Step

	Frames   int // tiles open at once: the greatest Lag, plus one
	Requests int // for each open tile
	Scratch  int // blocks, for each open tile

	Peers []int // the ranks that it sends to or receives from

	// holds gives, in an uneven plan, the segment that each block of a space is a part of. It
	// is nil for a space whose blocks take any segment, and are never covered several at a time.
	holds [Spaces][]int32
}
