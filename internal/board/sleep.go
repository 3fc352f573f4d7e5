package board

import "sync/atomic"

// A sleeper announces itself and then looks at the flag once more; a poster
// raises the flag and then looks for sleepers. With a fence between the two
// steps on both sides, one of them sees the other.

// Sleep asks the rank at seat to ring this rank's bell when it next posts or
// ends a turn, and returns the descriptor to sleep on. Rise must follow.
func (b *Board) Sleep(seat int) (fd int) {
	b.sleepsOn[b.seat].Store(int32(seat + 1))
	b.sleepers.Add(1)
	return b.bell.FD()
}

// Rise undoes Sleep.
func (b *Board) Rise() {
	b.sleepers.Add(-1)
	b.sleepsOn[b.seat].Store(0)
	b.bell.Drain()
}

// Wake rings the ranks that sleep on this one. A rank calls it before it waits.
func (b *Board) Wake() {
	var fence atomic.Int32
	fence.Add(1)
	if b.sleepers.Load() != 0 {
		b.ring()
	}
}

func (b *Board) ring() {
	me := int32(b.seat + 1)
	for seat := range b.sleepsOn {
		if on := &b.sleepsOn[seat]; on.Load() == me && on.CompareAndSwap(me, 0) {
			b.bell.Ring(seat)
		}
	}
}
