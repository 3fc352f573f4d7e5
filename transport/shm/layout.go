package shm

import (
	"sync/atomic"
	"unsafe"
)

// A segment holds the cells of each direction, and then one pool of buffers.
//
// A short message is one cell: a cache line with its sequence number, length,
// tag and bytes. A longer one is cut into chunks, each copied into a buffer and
// announced by a cell, so that the receiver copies one chunk out while the
// sender copies the next in. A single copy, by process_vm_readv, is no faster,
// and is slower on an oversubscribed host.
//
// Each end owns half the buffers. A buffer goes to the receiver with its chunk, and
// the receiver hands back the one that it has held longest. So a reply is
// written to lines that are in the writer's cache already.
const (
	cellCount   = 32
	inlineSize  = 40
	bufferCount = 16

	minBufferShift = 12 // a buffer holds an eager message
	maxBufferShift = 15 // larger ones gain nothing

	// Words that different cores write stay this far apart: processors fetch
	// cache lines in pairs.
	separation = 128

	directionsSize = 8192
)

type cell struct {
	head   atomic.Uint64 // stored last; see packHead
	length uint64        // of the whole message
	tag    uint64
	inline [inlineSize]byte
}

// direction is the part of a segment that one end writes and the other reads.
type direction struct {
	cells [cellCount]cell

	// ack holds the count of the peer's cells read, and above it a bit for
	// each buffer that flips whenever this end hands the buffer over.
	ack atomic.Uint64
	_   [separation - 8]byte

	// armed says what this end sleeps for. The peer clears it as it wakes this end.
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
	_ = directionsSize - 2*unsafe.Sizeof(direction{})
)

func segmentSize(bufferShift byte) int { return directionsSize + bufferCount<<bufferShift }

// chunk is a piece of a message in a buffer. With no length, the message is inline.
type chunk struct {
	buffer uint8
	length int
}

// packHead puts a cell's number, from 1, and its chunk in one word.
func packHead(number uint32, c chunk) uint64 {
	return uint64(number) | uint64(c.buffer)<<32 | uint64(c.length)<<40
}

func unpackHead(head uint64) (number uint32, c chunk) {
	return uint32(head), chunk{buffer: uint8(head >> 32), length: int(head >> 40)}
}

// bufferList is the buffers that an end owns, from the coldest to the warmest.
type bufferList struct {
	ring  [bufferCount]uint8
	first uint8
	count uint8
	owned uint32 // a bit for each
}

func (l *bufferList) pushCold(buffer uint8) {
	l.first--
	l.ring[l.first%bufferCount] = buffer
	l.count++
	l.owned |= 1 << buffer
}

func (l *bufferList) pushWarm(buffer uint8) {
	l.ring[(l.first+l.count)%bufferCount] = buffer
	l.count++
	l.owned |= 1 << buffer
}

func (l *bufferList) popCold() uint8 {
	buffer := l.ring[l.first%bufferCount]
	l.first++
	l.count--
	l.owned &^= 1 << buffer
	return buffer
}

func (l *bufferList) popWarm() uint8 {
	buffer := l.warmest()
	l.count--
	l.owned &^= 1 << buffer
	return buffer
}

func (l *bufferList) warmest() uint8 { return l.ring[(l.first+l.count-1)%bufferCount] }
