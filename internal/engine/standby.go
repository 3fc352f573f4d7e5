package engine

import "sync/atomic"

// CallersAreThreads says that calls come from C. Such a thread cannot run the goroutine of a
// call that it has started, and waking another takes many times as long as a short call.
var CallersAreThreads bool

// shortCall is the most elements after which a queue's goroutine stands by for another call.
// It always does after one on a stream, whose caller sees it end only then.
const shortCall = 64 << 10

// standby passes a request to a goroutine that is still awake from the one before.
type standby struct{ slot atomic.Pointer[Request] }

// vacant is in the slot while a goroutine stands by.
var vacant = new(Request)

// offer reports whether a goroutine has taken r.
func (s *standby) offer(r *Request) bool { return s.slot.CompareAndSwap(vacant, r) }

// await returns what is offered before linger gives up, or nil.
func (s *standby) await(linger func(over func() bool)) *Request {
	if !s.slot.CompareAndSwap(nil, vacant) {
		return nil
	}
	linger(func() bool { return s.slot.Load() != vacant })
	if r := s.slot.Swap(nil); r != vacant {
		return r
	}
	return nil
}
