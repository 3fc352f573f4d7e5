package hostshm

// Sleep asks the rank at seat to ring this rank's bell when it next posts or
// ends a turn, unless that request still stands, and returns the descriptor to
// sleep on. Rise follows the last call.
//
// A poster looks for sleepers without a fence, to keep that cost off every call,
// so one that posts at this very moment may not ring. After asking, the caller
// must look at the flag again after a short nap, before it trusts the bell.
func (b *Region) Sleep(seat int) (fd int, asked bool) {
	b.bell.Drain()
	if !b.asleep {
		b.asleep = true
		b.sleepers.Add(1)
	}
	return b.bell.FD(), b.sleepsOn[b.seat].Swap(int32(seat+1)) != int32(seat+1)
}

// Rise withdraws the request.
func (b *Region) Rise() {
	b.asleep = false
	b.sleepers.Add(-1)
	b.sleepsOn[b.seat].Store(0)
}

func (b *Region) ring() {
	me := int32(b.seat + 1)
	for seat := range b.sleepsOn {
		if on := &b.sleepsOn[seat]; on.Load() == me && on.CompareAndSwap(me, 0) {
			b.bell.Ring(seat)
		}
	}
}
