// Package hostshm is the memory that the ranks of one host share for collectives.
//
// Ranks take turns together. In a turn each seat has a note, which is a flag
// that others wait on, followed by the call's tag and a small payload. Larger
// data goes in the turn's bank. Slots and banks are reused in rotation, once
// every seat has finished the turn that last had them.
//
// Nothing read from a board is used as a length or an offset unchecked.
package hostshm

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/host/cacheline"
	"github.com/weftccl/weft/internal/host/shmem"
)

// Geometry is the size of a board's areas. All its ranks must use the same.
type Geometry struct {
	Ranks                  int
	Slots, SlotBytes       int
	Stagings, StagingBytes int
	LockstepStagings       int // of Stagings
}

const (
	// line keeps words that different ranks write apart, also from a processor
	// that fetches cache lines in pairs.
	line = 128
	page = 4096

	// SlotHeader is the offset of a note's payload.
	SlotHeader = int(unsafe.Sizeof(Slot{}))

	// phaseBits is the room for the rounds of one turn in a flag.
	phaseBits = 16
)

// The areas, in order: the count of sleepers; whom each sleeps on; each seat's
// last finished turn; the notes; the banks.
func (g Geometry) sleepsAt() int   { return line }
func (g Geometry) finishedAt() int { return roundUp(g.sleepsAt()+4*g.Ranks, line) }
func (g Geometry) notesAt() int    { return g.finishedAt() + line*g.Ranks }
func (g Geometry) noteStride() int { return roundUp(SlotHeader+g.SlotBytes, line) }
func (g Geometry) banksAt() int    { return roundUp(g.notesAt()+g.Slots*g.Ranks*g.noteStride(), page) }

// Size returns the bytes of the segment that a board needs.
func (g Geometry) Size() int { return g.banksAt() + g.Stagings*g.StagingBytes }

func roundUp(n, to int) int { return (n + to - 1) / to * to }

// Slot is the head of one seat's note. Its payload starts in the same cache
// line, so that a small message and its flag cross between cores together.
type Slot struct {
	Flag atomic.Uint64
	Tag  uint64
}

// Epoch is one tile's share of the board.
type Epoch struct {
	Slots   unsafe.Pointer // seat 0's note
	Staging unsafe.Pointer

	number uint64
}

// Level returns the value of a flag that has reached a phase of this turn.
func (t *Epoch) Level(phase int32) uint64 { return t.number<<phaseBits + uint64(phase) }

// lockstepNotes is all that ranks in lockstep need, and so few stay in cache: one
// in use, one that a slow rank may still be reading, and one being claimed.
const lockstepNotes = 3

// rotation hands out the slots of one area.
type rotation struct {
	base   unsafe.Pointer
	stride int
	used   []uint64 // the turn that last had each slot
	next   int
}

// take claims a slot for a turn, and returns the turn that must finish first.
func (r *rotation) take(turn uint64) (slot unsafe.Pointer, after uint64) {
	i := r.next
	if r.next++; r.next == len(r.used) {
		r.next = 0
	}
	after, r.used[i] = r.used[i], turn
	return unsafe.Add(r.base, i*r.stride), after
}

// area is notes or banks. Turns in lockstep have slots of their own.
type area struct{ lockstep, streaming rotation }

func newArea(base unsafe.Pointer, stride, slots, lockstep int) area {
	return area{
		rotation{base: base, stride: stride, used: make([]uint64, lockstep)},
		rotation{base: unsafe.Add(base, lockstep*stride), stride: stride, used: make([]uint64, slots-lockstep)},
	}
}

func (a *area) take(turn uint64, lockstep bool) (slot unsafe.Pointer, after uint64) {
	r := &a.streaming
	if lockstep {
		r = &a.lockstep
	}
	return r.take(turn)
}

// Region is one rank's view. One goroutine drives it at a time.
type Region struct {
	// The distances between two seats' notes, and between their shares of a bank.
	SlotStride, ShareStride int

	seat         int
	turn         uint64
	notes, banks area
	allFinished  uint64 // every seat is known to have finished this turn

	finished unsafe.Pointer
	asleep   bool
	sleepers *atomic.Int32
	sleepsOn []atomic.Int32 // for each sleeper, the seat that it waits for, plus one

	segment *shmem.Segment
	bell    *shmem.Bell
	Arena   *Arena
}

// New takes a seat at the board in segment, and takes over segment and bell.
func New(g Geometry, seat int, segment *shmem.Segment, bell *shmem.Bell) *Region {
	at := func(offset int) unsafe.Pointer { return unsafe.Pointer(&segment.Mem[offset]) }
	return &Region{
		SlotStride: g.noteStride(), ShareStride: g.StagingBytes / g.Ranks &^ 63, seat: seat,
		notes:    newArea(at(g.notesAt()), g.Ranks*g.noteStride(), g.Slots, lockstepNotes),
		banks:    newArea(at(g.banksAt()), g.StagingBytes, g.Stagings, g.LockstepStagings),
		finished: at(g.finishedAt()),
		sleepers: (*atomic.Int32)(at(0)),
		sleepsOn: unsafe.Slice((*atomic.Int32)(at(g.sleepsAt())), g.Ranks),
		segment:  segment, bell: bell, Arena: newArena(segment.FD(), seat),
	}
}

// Begin starts the next turn. Unless it returns 0, the caller must wait until
// every seat has finished the returned turn, and then call AllFinished.
func (b *Region) Begin(t *Epoch, lockstep, bank bool) (after uint64) {
	b.turn++
	t.number = b.turn
	t.Slots, after = b.notes.take(b.turn, lockstep)
	if ahead := uint64(len(b.notes.streaming.used)); after > b.allFinished && b.turn-after >= ahead {
		// A rank that runs ahead waits for several notes at once, so that it does
		// not take the slowest rank's cache line away at every turn.
		after += ahead / 4
	}
	if bank {
		var bankAfter uint64
		t.Staging, bankAfter = b.banks.take(b.turn, lockstep)
		after = max(after, bankAfter)
	}
	if after <= b.allFinished {
		return 0
	}
	return after
}

// Finished returns the word that holds the last turn that a seat has finished.
func (b *Region) Finished(seat int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Add(b.finished, seat*line))
}

// AllFinished records that every seat has finished a turn.
func (b *Region) AllFinished(turn uint64) { b.allFinished = turn }

// Slot returns a seat's note in a turn.
func (b *Region) Slot(t *Epoch, seat int) *Slot {
	return (*Slot)(unsafe.Add(t.Slots, seat*b.SlotStride))
}

// Post raises this rank's flag.
func (b *Region) Post(t *Epoch, phase int32, tag uint64) {
	note := b.Slot(t, b.seat)
	note.Tag = tag
	cacheline.Publish(&note.Flag, t.Level(phase))
	if b.sleepers.Load() != 0 {
		b.ring()
	}
}

// ClaimNext starts to fetch one of this rank's coming notes, for a payload of the
// given size. That takes the trip that reclaims those cache lines from their
// readers off a later call's path. A rank that is not in lockstep has no wait to
// hide it in, so it claims further ahead, and only what has been read.
func (b *Region) ClaimNext(lockstep bool, payload int) {
	const most, ahead = 2048, 2 // more gains nothing
	r := &b.notes.lockstep
	slot := r.next
	if !lockstep {
		r = &b.notes.streaming
		if slot = r.next + ahead; slot >= len(r.used) {
			slot -= len(r.used)
		}
		if r.used[slot] > b.allFinished {
			return
		}
	}
	cacheline.Claim(unsafe.Add(r.base, slot*r.stride+b.seat*b.SlotStride), SlotHeader+min(payload, most))
}

// End finishes a turn. Turns end in the order in which they began.
func (b *Region) End(t *Epoch, lockstep bool) {
	if lockstep {
		b.allFinished = t.number - 1
	}
	cacheline.Publish(b.Finished(b.seat), t.number)
	if b.sleepers.Load() != 0 {
		b.ring()
	}
}

// Close leaves the board. Buffers from its arena stay valid until they are freed.
func (b *Region) Close() error {
	b.Arena.close()
	return errors.Join(b.bell.Close(), b.segment.Close())
}
