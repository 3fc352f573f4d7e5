package exec

import (
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/engine/link"
)

// An AllToAllV has no schedule, since only each pair knows its lengths. The
// ranks pair off in turn, a few pairs at a time, and swap their buffers in
// pieces, so that one that is swapped in place needs little scratch.
const (
	swapsAtOnce = 8
	swapPiece   = 512 << 10
)

// swap is the exchange with one partner.
type swap struct {
	link           *link.Link
	dst, src       []byte
	sent, received transfer
}

// swapper runs AllToAllV.
type swapper struct {
	*driver
	space *workspace
	swaps []swap
	calls *counter
}

func (x *swapper) run(call *Call) error {
	dst, src := unsafe.Slice((*[]byte)(call.Dst), x.Size), unsafe.Slice((*[]byte)(call.Src), x.Size)
	if x.swaps == nil {
		for peer := range x.Size {
			if peer != x.Rank {
				x.Links.Get(peer, link.Collectives)
			}
		}
		x.swaps = make([]swap, swapsAtOnce)
		x.calls = x.Meter.counter(AllToAllV, "direct")
	}
	x.calls.add(1)
	defer clear(x.swaps)
	for first := 0; first < x.Size; first += swapsAtOnce {
		swaps, longest := x.swaps[:0], 0
		for k := first; k < min(first+swapsAtOnce, x.Size); k++ {
			peer := (k + x.Size - x.Rank) % x.Size
			if peer == x.Rank {
				continue
			}
			swaps = append(swaps, swap{link: x.Links.Get(peer, link.Collectives), dst: dst[peer], src: src[peer]})
			s := &swaps[len(swaps)-1]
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
	for at, own := 0, src[x.Rank]; at < len(own); at += swapPiece {
		copy(dst[x.Rank][at:], piece(own, at))
	}
	return nil
}

func piece(buf []byte, at int) []byte { return buf[at:min(at+swapPiece, len(buf))] }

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
			x.send(&s.sent, s.link, piece(s.src, at), tag+uint64(len(s.src)))
		}
		if at == 0 || at < len(s.dst) {
			landing := piece(s.dst, at)
			if s.inPlace() {
				landing = x.space.reserve(swapsAtOnce * swapPiece)[i*swapPiece:][:len(landing)]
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
		if s := &swaps[i]; s.inPlace() && at < len(s.dst) {
			copy(s.dst[at:], s.received.Buf)
		}
	}
	return nil
}

func (s *swap) inPlace() bool {
	return len(s.dst) > 0 && unsafe.SliceData(s.dst) == unsafe.SliceData(s.src)
}

// swapMismatch explains a message whose tag says that it is part of sent bytes.
func (x *swapper) swapMismatch(s *swap, sent uint64) error {
	const implausible = 1 << 48 // another call's tag, not a length
	peer, elem := s.link.Peer, x.call.elem()
	if sent >= implausible {
		return x.mismatch(peer)
	}
	return x.disagree(peer,
		fmt.Sprintf("AllToAllV(%d x %v from rank %d)", len(s.dst)/elem.Size(), elem, peer),
		fmt.Sprintf("AllToAllV(%d x %v to rank %d)", int(sent)/elem.Size(), elem, x.Rank))
}
