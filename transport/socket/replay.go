package socket

import (
	"sync/atomic"

	"github.com/weftccl/weft/transport"
)

const (
	// copyLimit is the longest message that is copied for replay. A longer one
	// stays in the caller's buffer until it is acknowledged.
	copyLimit = 64 << 10

	minSlot      = 128
	minReplay    = 1 << 10
	freeReplay   = 4 * transport.EagerLimit // every connection may have this much
	maxReplay    = 8 * copyLimit
	replayBudget = 8 << 20 // beyond freeReplay, for all of an endpoint's connections
)

// budget is a number of bytes that several connections draw on.
type budget struct{ left atomic.Int64 }

func (b *budget) add(n int) { b.left.Add(int64(n)) }

func (b *budget) take(n int) bool {
	if b.left.Add(-int64(n)) < 0 {
		b.add(n)
		return false
	}
	return true
}

// takeSpare is take for memory that only speeds things up. It leaves half.
func (b *budget) takeSpare(n int) bool { return b.hasSpare(n) && b.take(n) }

func (b *budget) hasSpare(n int) bool { return b.left.Load()-int64(n) >= replayBudget/2 }

// replay holds copies of the sends that are Done but not yet acknowledged.
// Positions only ever rise; a position's place in buf is its low bits.
//
// It asks for an acknowledgement before half of it is taken by messages that
// would get none, so an eager send always finds room once the peer has caught up.
type replay struct {
	budget     *budget
	buf        []byte
	head, tail int
	asked      int // an acknowledgement will come for everything before this
}

// slot is room for one message.
type slot struct {
	buf []byte
	end int  // what to release when it is acknowledged; never 0
	ask bool // it needs a prompt acknowledgement
}

func (r *replay) reserve(n int) (slot, bool) {
	need := (max(n, 1) + minSlot - 1) &^ (minSlot - 1)
	// Growing a little spares an exchange of messages any acknowledgements.
	for r.unasked()+need > len(r.buf)/2 && len(r.buf) < max(freeReplay, 8*need) && r.grow() {
	}
	size := len(r.buf)
	if need > size/2 {
		return slot{}, false
	}
	start := r.tail
	if at := start & (size - 1); at+need > size {
		start += size - at
	}
	if start+need-r.head > size {
		return slot{}, false
	}
	r.tail = start + need
	s := slot{buf: r.buf[start&(size-1):][:n], end: r.tail, ask: r.unasked() > size/2}
	if s.ask {
		r.asked = r.tail
	}
	return s, true
}

func (r *replay) unasked() int { return r.tail - max(r.head, r.asked) }

func (r *replay) release(end int) { r.head = max(r.head, end) }

// grow starts afresh in a buffer twice the size. Slots keep the old one alive.
func (r *replay) grow() bool {
	size := max(minReplay, 2*len(r.buf))
	if size > maxReplay || !r.budget.take(charge(size)-charge(len(r.buf))) {
		return false
	}
	r.buf = make([]byte, size)
	r.tail = (r.tail + size - 1) &^ (size - 1)
	r.head = r.tail
	return true
}

func (r *replay) free() {
	r.budget.add(charge(len(r.buf)))
	r.buf = nil
}

func charge(size int) int { return max(0, size-freeReplay) }
