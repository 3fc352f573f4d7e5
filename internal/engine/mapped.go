package engine

import (
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/board"
	"github.com/weftccl/weft/internal/sched"
)

// mapFrom is the size from which an allreduce on one board first asks whether
// all the buffers are shared. Below it, asking costs more than it can save.
const mapFrom = 1 << 20

// mappedBuffers is every seat's buffers, as this process sees them.
type mappedBuffers struct {
	program  *program
	src, dst []unsafe.Pointer
}

func (m *mappedBuffers) of(r *sched.Ref) unsafe.Pointer {
	if r.Space == sched.PeerSrc {
		return m.src[r.Owner]
	}
	return m.dst[r.Owner]
}

// offer is the payload of a note that says where a rank's buffers are.
type offer struct{ src, dst board.Location }

// runMapped runs an allreduce straight on the ranks' buffers, if all of them
// came from Alloc.
func (x *executor) runMapped(call *Call) (ran bool, err error) {
	var turn board.Turn
	if err := x.beginTurn(&turn, true, false); err != nil {
		return false, err
	}
	offered := func(seat int) *offer {
		return (*offer)(unsafe.Add(unsafe.Pointer(x.board.Note(&turn, seat)), board.NoteHeader))
	}
	arena := x.board.Arena
	*offered(x.seat) = offer{arena.Locate(call.Src, x.bytes), arena.Locate(call.Dst, x.bytes)}
	if err := x.meet(&turn, 1); err != nil {
		return false, err
	}
	for seat := range x.seats {
		if o := offered(seat); o.src.Bytes == 0 || o.dst.Bytes == 0 {
			x.board.End(&turn, true)
			return false, nil
		}
	}

	m := &x.mapped
	if m.program == nil {
		if m.program, err = x.compile(x.comm.layout.Mapped(), 0, false); err != nil {
			return false, err
		}
		m.src, m.dst = make([]unsafe.Pointer, len(x.seats)), make([]unsafe.Pointer, len(x.seats))
	}
	arena.Trim()
	m.src[x.seat], m.dst[x.seat] = call.Src, call.Dst
	defer func() { m.src[x.seat], m.dst[x.seat] = nil, nil }()
	for seat, rank := range x.seats {
		if seat == x.seat {
			continue
		}
		o := *offered(seat)
		if m.src[seat], err = arena.Map(o.src, x.bytes); err == nil {
			m.dst[seat], err = arena.Map(o.dst, x.bytes)
		}
		if err != nil {
			return false, x.comm.giveUp(fmt.Errorf("mapping a buffer of rank %d: %w", rank, err))
		}
	}

	usual := x.current
	x.load(m.program, x.bytes)
	err = x.run(call)
	x.load(usual, x.bytes)
	if err == nil {
		err = x.meet(&turn, 2)
	}
	if err == nil {
		x.board.End(&turn, true)
	}
	return true, err
}

// meet is a barrier among the seats, inside a turn.
func (x *executor) meet(t *board.Turn, phase int32) error {
	x.board.Post(t, phase, x.comm.journal.tag)
	for seat := range x.seats {
		if err := x.awaitFlag(t, seat, phase); err != nil {
			return err
		}
	}
	return nil
}
