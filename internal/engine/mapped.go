package engine

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// mapFrom is the size from which an allreduce on one board first asks whether
// all the buffers are shared. Below it, asking costs more than it can save.
const mapFrom = 1 << 20

// offer is the payload of a note that says where a rank's buffers are.
type offer struct{ src, dst hostshm.Location }

func (o *offer) whole() bool { return o.src.Bytes != 0 && o.dst.Bytes != 0 }

// runMapped runs an allreduce straight on the ranks' buffers, if all of them
// came from Alloc.
func (x *executor) runMapped(call *Call) (ran bool, err error) {
	var turn hostshm.Epoch
	if after := x.board.Begin(&turn, true, false); after != 0 {
		if err := x.awaitFinished(after); err != nil {
			return false, err
		}
	}
	offered := func(seat int) *offer {
		return (*offer)(unsafe.Add(unsafe.Pointer(x.board.Slot(&turn, seat)), hostshm.SlotHeader))
	}
	arena := x.board.Arena
	own := offer{arena.Locate(call.Src, x.bytes), arena.Locate(call.Dst, x.bytes)}
	*offered(x.seat) = own
	defer func() {
		if err == nil || !own.whole() {
			return
		}
		// Peers may be working on these buffers still, or be frozen halfway.
		if failure := errors.Join(arena.Detach(own.src), arena.Detach(own.dst)); failure != nil {
			err = fmt.Errorf("%w; free this call's buffers, which peers may still write to: %w", err, failure)
		}
	}()
	if err := x.meet(&turn, 1); err != nil {
		return false, err
	}
	for seat := range x.seats {
		if !offered(seat).whole() {
			x.board.End(&turn, true)
			return false, nil
		}
	}

	if x.mapped == nil {
		if x.mapped, err = x.compile(x.comm.layout.Mapped(), 0, false); err != nil {
			return false, err
		}
	}
	defer x.load(x.current, x.bytes)
	x.load(x.mapped, x.bytes)
	bases := x.frames[0].bases
	defer clear(bases)

	arena.Trim()
	for seat, rank := range x.seats {
		src, dst := call.Src, call.Dst
		if o := *offered(seat); seat != x.seat {
			if src, err = arena.Map(o.src, x.bytes); err == nil {
				dst, err = arena.Map(o.dst, x.bytes)
			}
			if err != nil {
				return false, x.comm.giveUp(fmt.Errorf("mapping a buffer of rank %d: %w", rank, err))
			}
		}
		bases[peerBase(seat, sched.PeerSrc)], bases[peerBase(seat, sched.PeerDst)] = src, dst
	}
	if err := x.run(call); err != nil {
		return true, err
	}
	if err := x.meet(&turn, 2); err != nil {
		return true, err
	}
	x.board.End(&turn, true)
	return true, nil
}

// meet is a barrier among the seats, inside a turn.
func (x *executor) meet(t *hostshm.Epoch, phase int32) error {
	x.board.Post(t, phase, x.comm.journal.tag)
	for seat := range x.seats {
		if err := x.awaitFlag(t, seat, phase); err != nil {
			return err
		}
	}
	return nil
}
