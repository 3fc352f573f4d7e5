package socket

import (
	"sync/atomic"

	"github.com/weftccl/weft/transport"
)

const (
	// copyLimit is the longest message that is copied for resending. A longer one
	// stays in the caller's buffer until it is acknowledged.
	copyLimit = 64 << 10

	reserveAlign = 128
	minResend    = 1 << 10
	freeResend   = 4 * transport.EagerLimit // every connection may have this much
	usualResend  = 8 * copyLimit
	maxResend    = 32 * copyLimit
	memoryLimit  = 8 << 20 // beyond freeResend, for all of an endpoint's connections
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

func (b *budget) hasSpare(n int) bool { return b.left.Load()-int64(n) >= memoryLimit/2 }

// resendBuffer holds copies of the sends that are Done but not yet acknowledged.
// Positions only ever rise; a position's place in buf is its low bits.
//
// It asks for an acknowledgement before half of it is taken by messages that
// would get none, so an eager send always finds room once the peer has caught up.
type resendBuffer struct {
	budget *budget

	// large lets it grow past usualResend while memory is to spare, so that a run of sends seldom waits
	// for an acknowledgement. Ranks that take turns on a core would only push each other out of its cache.
	large bool

	buf        []byte
	head, tail int
	asked      int // an acknowledgement will come for everything before this
}

// reservation is room for one message.
type reservation struct {
	buf []byte
	end int  // what to release when it is acknowledged; never 0
	ask bool // it needs a prompt acknowledgement
}

func (r *resendBuffer) reserve(n int) (reservation, bool) {
	need := (max(n, 1) + reserveAlign - 1) &^ (reserveAlign - 1)
	// Growing a little spares an exchange of messages any acknowledgements.
	for r.unasked()+need > len(r.buf)/2 && len(r.buf) < max(freeResend, 8*need) && r.grow() {
	}
	size := len(r.buf)
	if need > size/2 {
		return reservation{}, false
	}
	start := r.tail
	if at := start & (size - 1); at+need > size {
		start += size - at
	}
	if start+need-r.head > size {
		return reservation{}, false
	}
	r.tail = start + need
	s := reservation{buf: r.buf[start&(size-1):][:n], end: r.tail, ask: r.unasked() > size/2}
	if s.ask {
		r.asked = r.tail
	}
	return s, true
}

func (r *resendBuffer) unasked() int { return r.tail - max(r.head, r.asked) }

func (r *resendBuffer) release(end int) { r.head = max(r.head, end) }

// grow starts afresh in a buffer twice the size. Reservations keep the old one alive.
func (r *resendBuffer) grow() bool {
	size := max(minResend, 2*len(r.buf))
	cost := charge(size) - charge(len(r.buf))
	if size > maxResend || size > usualResend && (!r.large || !r.budget.hasSpare(cost)) || !r.budget.take(cost) {
		return false
	}
	r.buf = make([]byte, size)
	r.tail = (r.tail + size - 1) &^ (size - 1)
	r.head = r.tail
	return true
}

func (r *resendBuffer) free() {
	r.budget.add(charge(len(r.buf)))
	r.buf = nil
}

// charge is what a buffer of this size takes from the budget.
func charge(size int) int { return max(0, size-freeResend) }
