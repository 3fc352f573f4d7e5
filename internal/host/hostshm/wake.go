package hostshm

// RequestWake asks a local rank to wake this one when it next posts or ends an
// epoch, and returns the descriptor to sleep on. CancelWake follows the last call.
//
// A poster looks for sleepers without a fence, to keep that cost off every call,
// so one that posts at this very moment may miss a new request. The wake-up is sure
// only if the request stood already; otherwise the caller naps and looks again.
func (r *Region) RequestWake(localRank int) (fd int, sure bool) {
	r.waker.Drain()
	if !r.asleep {
		r.asleep = true
		r.sleepers.Add(1)
	}
	return r.waker.FD(), r.sleepsOn[r.LocalRank].Swap(int32(localRank+1)) == int32(localRank+1)
}

// CancelWake withdraws the request.
func (r *Region) CancelWake() {
	r.asleep = false
	r.sleepers.Add(-1)
	r.sleepsOn[r.LocalRank].Store(0)
}

// Ahead counts the ranks before this one that sleep on the same local rank.
func (r *Region) Ahead() (sleepers int) {
	awaited := r.sleepsOn[r.LocalRank].Load()
	for localRank := range r.LocalRank {
		if awaited != 0 && r.sleepsOn[localRank].Load() == awaited {
			sleepers++
		}
	}
	return sleepers
}

func (r *Region) wakeSleepers() {
	me := int32(r.LocalRank + 1)
	for localRank := range r.sleepsOn {
		if on := &r.sleepsOn[localRank]; on.Load() == me && on.CompareAndSwap(me, 0) {
			r.waker.Wake(localRank)
		}
	}
}
