package shm

import (
	"sync/atomic"
	"unsafe"
)

// A segment holds a lane for each direction, and then one pool of slots.
//
// A short message is one cell: a cache line with its sequence number, length,
// tag and bytes. A longer one is cut into chunks, each copied into a slot and
// announced by a cell, so that the receiver copies one chunk out while the
// sender copies the next in.
//
// Each end owns half the slots. A slot goes to the receiver with its chunk, and
// the receiver hands back the one that it has held longest. So a reply is
// written to lines that are in the writer's cache already.
const (
	cellCount  = 32
	inlineSize = 40
	slotCount  = 16

	minSlotShift = 12 // a slot holds an eager message
	maxSlotShift = 15

	// Words that different cores write stay this far apart: processors fetch
	// cache lines in pairs.
	separation = 128

	lanesSize = 8192
)

type cell struct {
	head   atomic.Uint64 // stored last; see packHead
	length uint64        // of the whole message
	tag    uint64
	inline [inlineSize]byte
}

// lane is the part of a segment that one end writes and the other reads.
type lane struct {
	cells [cellCount]cell

	// receipt holds the count of the peer's cells read, and above it a bit for
	// each slot that flips whenever this end hands the slot over.
	receipt atomic.Uint64
	_       [separation - 8]byte

	// armed says what this end sleeps for. The peer clears it as it wake-ups.
	armed  atomic.Uint32
	closed atomic.Uint32
	_      [separation - 8]byte
}

const (
	wantsCell = 1 << iota
	wantsRoom
)

// These fail to compile if the layout outgrows its space.
const (
	_ = 64 - unsafe.Sizeof(cell{})
	_ = lanesSize - 2*unsafe.Sizeof(lane{})
)

func segmentSize(slotShift byte) int { return lanesSize + slotCount<<slotShift }

// chunk is a piece of a message in a slot. With no length, the message is inline.
type chunk struct {
	slot   uint8
	length int
}

// packHead puts a cell's number, from 1, and its chunk in one word.
func packHead(number uint32, c chunk) uint64 {
	return uint64(number) | uint64(c.slot)<<32 | uint64(c.length)<<40
}

func unpackHead(head uint64) (number uint32, c chunk) {
	return uint32(head), chunk{slot: uint8(head >> 32), length: int(head >> 40)}
}

// slotList is the slots that an end owns, from the coldest to the warmest.
type slotList struct {
	ring  [slotCount]uint8
	first uint8
	count uint8
	owned uint32 // a bit for each
}

func (l *slotList) pushCold(slot uint8) {
	l.first--
	l.ring[l.first%slotCount] = slot
	l.count++
	l.owned |= 1 << slot
}

func (l *slotList) pushWarm(slot uint8) {
	l.ring[(l.first+l.count)%slotCount] = slot
	l.count++
	l.owned |= 1 << slot
}

func (l *slotList) popCold() uint8 {
	slot := l.ring[l.first%slotCount]
	l.first++
	l.count--
	l.owned &^= 1 << slot
	return slot
}

func (l *slotList) popWarm() uint8 {
	slot := l.warmest()
	l.count--
	l.owned &^= 1 << slot
	return slot
}

func (l *slotList) warmest() uint8 { return l.ring[(l.first+l.count-1)%slotCount] }
