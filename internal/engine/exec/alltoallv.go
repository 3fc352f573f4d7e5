package exec

import (
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// The blocks of an AllToAllV that are not merged (merge.go) have no schedule, since only each
// pair knows its lengths. The ranks pair off in turn, a few pairs at a time, and swap their
// buffers in pieces, so that one that is swapped in place needs little scratch.
const (
	swapsAtOnce = 8
	swapPiece   = 512 << 10
)

// swap is the exchange with one partner.
type swap struct {
	link           *link.Link
	dst, src       []byte
	inPlace        bool
	sent, received transfer
}

// swapper runs the part of an AllToAllV that is not merged.
type swapper struct {
	*driver
	space *workspace
	swaps []swap
	calls *counter
	task  *task // if the long blocks are on a GPU
}

// allUnmerged, as the longest merged block, leaves even the empty ones to be swapped.
const allUnmerged = -1

// run swaps the blocks that are longer than merged.
func (x *swapper) run(dst, src [][]byte, merged int) error {
	unmerged := func(block []byte) []byte {
		if len(block) <= merged {
			return nil
		}
		return block
	}
	swapsWith := func(peer int) bool { return peer != x.Rank && max(len(dst[peer]), len(src[peer])) > merged }
	for peer := range x.Size {
		if swapsWith(peer) {
			x.Links.Get(peer, link.Collectives) // so that they connect side by side
		}
	}
	x.swaps = grown(x.swaps, swapsAtOnce)
	defer clear(x.swaps)
	for first := 0; first < x.Size; first += swapsAtOnce {
		swaps, longest := x.swaps[:0], 0
		for peer := range x.partners(first) {
			if !swapsWith(peer) {
				continue
			}
			swaps = append(swaps, swap{link: x.Links.Get(peer, link.Collectives), dst: unmerged(dst[peer]), src: unmerged(src[peer])})
			s := &swaps[len(swaps)-1]
			s.inPlace = x.task == nil && len(s.dst) > 0 && address(s.dst) == address(s.src)
			if err := x.connected(s.link); err != nil {
				return err
			}
			longest = max(longest, len(s.dst), len(s.src))
		}
		for at := 0; at == 0 || at < longest; at += swapPiece {
			if err := x.swapPieces(swaps, at); err != nil {
				x.quiesce() // before the swaps are cleared
				return err
			}
		}
	}
	x.space.handBack()
	for at, own := 0, unmerged(src[x.Rank]); at < len(own); at += swapPiece {
		copy(dst[x.Rank][at:], piece(own, at))
	}
	return nil
}

// partners yields the ranks that this one swaps with in the turns from first.
func (e *Env) partners(first int) func(yield func(peer int) bool) {
	return func(yield func(int) bool) {
		for k := first; k < min(first+swapsAtOnce, e.Size) && yield((k+e.Size-e.Rank)%e.Size); k++ {
		}
	}
}

// count adds to Stats a call of which nothing was merged.
func (x *swapper) count() {
	if x.calls == nil {
		x.calls = x.Meter.counter(AllToAllV, "direct")
	}
	x.calls.add(1)
}

func piece(buf []byte, at int) []byte { return buf[at:min(at+swapPiece, len(buf))] }

// piece returns the host's view of part of a peer's block.
func (x *swapper) piece(block []byte, peer int, space sched.Space, at int) ([]byte, error) {
	if x.task == nil || len(block) <= plan.AlwaysMerged {
		return piece(block, at), nil
	}
	return x.showPiece(x.task, blockBase(peer, space), at)
}

// swapPieces moves the pieces that start at one offset. Even an empty buffer
// sends a message, and its tag carries the buffer's length, so that a pair that
// disagrees finds out.
func (x *swapper) swapPieces(swaps []swap, at int) error {
	if err := x.interrupted(); err != nil {
		return err
	}
	tag := x.journal.tag
	for i := range swaps {
		s := &swaps[i]
		if at == 0 || at < len(s.src) {
			leaving, err := x.piece(s.src, s.link.Peer, sched.Src, at)
			if err != nil {
				return err
			}
			x.send(&s.sent, s.link, leaving, tag+uint64(len(s.src)))
		}
		if at == 0 || at < len(s.dst) {
			landing, err := x.piece(s.dst, s.link.Peer, sched.Dst, at)
			if err != nil {
				return err
			}
			if s.inPlace {
				landing = x.space.borrow(swapsAtOnce * swapPiece)[i*swapPiece:][:len(landing)]
			}
			x.recv(&s.received, s.link, landing)
		}
	}
	for i := range swaps {
		s := &swaps[i]
		if at > 0 && at >= len(s.dst) {
			continue
		}
		if err := x.finish(&s.received); err != nil {
			return err
		}
		if sent := s.received.Tag - tag; sent != uint64(len(s.dst)) || s.received.N != len(s.received.Buf) {
			return x.swapMismatch(s, sent)
		}
	}
	if err := x.finishAll(); err != nil {
		return err
	}
	for i := range swaps {
		if s := &swaps[i]; s.inPlace && at < len(s.dst) {
			copy(s.dst[at:], s.received.Buf)
		}
	}
	return nil
}

// swapMismatch explains a message whose tag says that it is part of sent bytes.
func (x *swapper) swapMismatch(s *swap, sent uint64) error {
	const implausible = 1 << 48 // another call's tag, not a length
	if sent >= implausible {
		return x.mismatch(s.link.Peer)
	}
	return x.lengthsDiffer(s.link.Peer, len(s.dst), int(sent))
}
