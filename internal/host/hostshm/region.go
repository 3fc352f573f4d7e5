// Package hostshm is the memory that the ranks of one host share for collectives.
//
// Each tile of a call is an epoch, which all the ranks go through in order. In an
// epoch each rank has a slot: a flag that others wait on, the call's tag and a
// small payload. Larger data goes in the epoch's staging buffer. Both are reused
// in rotation, once every rank has finished the epoch that last had them.
//
// Huge pages gain nothing measurable here, and CLDEMOTE after a write is slower.
//
// Nothing read from a region is used as a length or an offset unchecked.
package hostshm

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/host/cacheline"
	"github.com/weftccl/weft/internal/host/shmem"
)

// Geometry is the size of a region's areas. All its ranks must use the same.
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

	// SlotHeader is the offset of a slot's payload.
	SlotHeader = int(unsafe.Sizeof(Slot{}))

	// phaseBits is the room for the rounds of one epoch in a flag.
	phaseBits = 16
)

// The areas, in order: the count of sleepers, the bytes that the arenas have used, and a restState; whom each sleeps on; each
// local rank's last finished epoch; the slots; the staging buffers.
func (g Geometry) sleepsAt() int   { return line }
func (g Geometry) finishedAt() int { return roundUp(g.sleepsAt()+4*g.Ranks, line) }
func (g Geometry) slotsAt() int    { return g.finishedAt() + line*g.Ranks }
func (g Geometry) slotStride() int { return roundUp(SlotHeader+g.SlotBytes, line) }
func (g Geometry) stagingsAt() int { return roundUp(g.slotsAt()+g.Slots*g.Ranks*g.slotStride(), page) }

// Size returns the bytes of the segment that a region needs.
func (g Geometry) Size() int { return g.stagingsAt() + g.Stagings*g.StagingBytes }

func roundUp(n, to int) int { return (n + to - 1) / to * to }

// Slot is the head of one local rank's slot. Its payload starts in the same cache
// line, so that a small message and its flag cross between cores together.
type Slot struct {
	Flag atomic.Uint64
	Tag  uint64
}

// Epoch is one tile's share of the region.
type Epoch struct {
	Slots   unsafe.Pointer // localRank 0's slot
	Staging unsafe.Pointer

	number uint64
}

// FlagValue returns the value of a flag that has reached a phase of this epoch.
func (e *Epoch) FlagValue(phase int32) uint64 { return e.number<<phaseBits + uint64(phase) }

// lockstepSlots is all that ranks in lockstep need, and so few stay in cache: one
// in use, one that a slow rank may still be reading, and one being prefetched.
const lockstepSlots = 3

// rotation hands out the slots of one area.
type rotation struct {
	base   unsafe.Pointer
	stride int
	used   []uint64 // the epoch that last had each slot
	next   int
}

// take claims a slot for an epoch, and returns the epoch that must finish first.
func (ro *rotation) take(epoch uint64) (slot unsafe.Pointer, after uint64) {
	i := ro.next
	ro.next++
	if ro.next == len(ro.used) {
		ro.next = 0
	}
	after = ro.used[i]
	ro.used[i] = epoch
	return unsafe.Add(ro.base, i*ro.stride), after
}

// area is slots or staging buffers. Epochs in lockstep have slots of their own.
type area struct{ lockstep, streaming rotation }

func newArea(base unsafe.Pointer, stride, slots, lockstep int) area {
	return area{
		rotation{base: base, stride: stride, used: make([]uint64, lockstep)},
		rotation{base: unsafe.Add(base, lockstep*stride), stride: stride, used: make([]uint64, slots-lockstep)},
	}
}

func (a *area) take(epoch uint64, lockstep bool) (slot unsafe.Pointer, after uint64) {
	ro := &a.streaming
	if lockstep {
		ro = &a.lockstep
	}
	return ro.take(epoch)
}

// Region is one rank's view. One goroutine drives it at a time.
type Region struct {
	// The distances between two local ranks' slots, and between their shares of a staging buffer.
	SlotStride, ShareStride int

	LocalRank int

	epoch           uint64
	slots, stagings area
	allFinished     uint64 // every local rank is known to have finished this epoch

	finished unsafe.Pointer
	asleep   bool
	sleepers *atomic.Int32
	sleepsOn []atomic.Int32 // for each sleeper, the local rank that it waits for, plus one

	geometry Geometry
	rest     *restState
	resting  bool

	segment *shmem.Segment
	waker   *shmem.Waker
	Arena   *Arena
}

// New makes one local rank's view of the region in segment. It takes over segment and waker.
func New(g Geometry, localRank int, segment *shmem.Segment, waker *shmem.Waker) *Region {
	at := func(offset int) unsafe.Pointer { return unsafe.Pointer(&segment.Mem[offset]) }
	return &Region{
		SlotStride: g.slotStride(), ShareStride: g.StagingBytes / g.Ranks &^ 63, LocalRank: localRank,
		slots:    newArea(at(g.slotsAt()), g.Ranks*g.slotStride(), g.Slots, lockstepSlots),
		stagings: newArea(at(g.stagingsAt()), g.StagingBytes, g.Stagings, g.LockstepStagings),
		finished: at(g.finishedAt()),
		sleepers: (*atomic.Int32)(at(0)),
		sleepsOn: unsafe.Slice((*atomic.Int32)(at(g.sleepsAt())), g.Ranks),
		geometry: g, rest: (*restState)(at(16)),
		segment: segment, waker: waker, Arena: newArena(segment.FD(), g.Size(), (*atomic.Int64)(at(8))),
	}
}

var batchSlotWait = tuning.BatchSlotWait.On()

// Begin starts the next epoch. Unless it returns 0, the caller must wait until
// every local rank has finished the returned epoch, and then call AllFinished.
func (r *Region) Begin(e *Epoch, lockstep, staging bool) (after uint64) {
	r.epoch++
	e.number = r.epoch
	e.Slots, after = r.slots.take(r.epoch, lockstep)
	if ahead := uint64(len(r.slots.streaming.used)); after > r.allFinished && r.epoch-after >= ahead && batchSlotWait {
		// A rank that runs ahead waits for several slots at once, so that it does
		// not take the slowest rank's cache line away at every epoch.
		after += ahead / 4
	}
	if staging {
		var stagingAfter uint64
		e.Staging, stagingAfter = r.stagings.take(r.epoch, lockstep)
		after = max(after, stagingAfter)
	}
	if after <= r.allFinished {
		return 0
	}
	return after
}

// Finished returns the word that holds the last epoch that a local rank has finished.
func (r *Region) Finished(localRank int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Add(r.finished, localRank*line))
}

// AllFinished records that every local rank has finished an epoch.
func (r *Region) AllFinished(epoch uint64) { r.allFinished = epoch }

// Slot returns a local rank's slot in an epoch.
func (r *Region) Slot(e *Epoch, localRank int) *Slot {
	return (*Slot)(unsafe.Add(e.Slots, localRank*r.SlotStride))
}

// Post sets this rank's flag.
func (r *Region) Post(e *Epoch, phase int32, tag uint64) {
	slot := r.Slot(e, r.LocalRank)
	slot.Tag = tag
	cacheline.Publish(&slot.Flag, e.FlagValue(phase))
	if r.sleepers.Load() != 0 {
		r.wakeSleepers()
	}
}

// PrefetchSlot starts to fetch one of this rank's coming slots, of which it will fill so
// many bytes. That takes the trip that reclaims those cache lines from their
// readers off a later call's path. A rank that is not in lockstep has no wait to
// hide it in, so it fetches further ahead, and only what has been read.
func (r *Region) PrefetchSlot(lockstep bool, bytes int) {
	const most, ahead = SlotHeader + 2048, 2 // more gains nothing
	ro := &r.slots.lockstep
	slot := ro.next
	if !lockstep {
		ro = &r.slots.streaming
		slot = ro.next + ahead
		if slot >= len(ro.used) {
			slot -= len(ro.used)
		}
		if ro.used[slot] > r.allFinished {
			return
		}
	}
	from := 0
	if lockstep && r.geometry.Ranks > 2 {
		from = 64 // one of so many would look at the flag, and take its line back, before it is written
	}
	if bytes > from {
		cacheline.Claim(unsafe.Add(ro.base, slot*ro.stride+r.LocalRank*r.SlotStride+from), min(bytes, most)-from)
	}
}

// End finishes an epoch. Epochs end in the order in which they began.
func (r *Region) End(e *Epoch, lockstep bool) {
	if lockstep {
		r.allFinished = e.number - 1
	}
	cacheline.Publish(r.Finished(r.LocalRank), e.number)
	if r.sleepers.Load() != 0 {
		r.wakeSleepers()
	}
}

// Close leaves the region. Buffers from its arena stay valid until they are freed.
func (r *Region) Close() error {
	r.Arena.close()
	return errors.Join(r.waker.Close(), r.segment.Close())
}
