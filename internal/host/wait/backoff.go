package wait

import (
	"context"
	"runtime"
	"time"

	"github.com/weftccl/weft/transport"
)

// Stage is what to do after a poll that moved nothing.
type Stage uint8

// The stages of a wait, in order.
const (
	Spinning Stage = iota // poll again at once
	Yielding              // offer the core to others first
	Parking               // sleep on descriptors, or for a Nap
)

// What a Home may have in place of a processor.
const (
	NoCPU  = -1 // it never moves
	AnyCPU = -2 // many are free
)

// The bounds of a Nap.
const (
	ShortestNap = 50 * time.Microsecond
	LongestNap  = 100 * time.Millisecond
)

// Backoff takes one wait through its stages.
type Backoff struct {
	Spins     int           // polls before the first yield
	YieldFor  time.Duration // from the first reading of the clock until parking
	MinYields int           // before parking, however long they take

	polls int
	since time.Time
}

// Reset starts again, after a poll that moved something.
func (b *Backoff) Reset() {
	b.polls = 0
	b.since = time.Time{}
}

// Next counts a poll that moved nothing.
func (b *Backoff) Next() Stage {
	const yieldsPerClock = 16 // most waits end sooner, and never read the clock
	b.polls++
	yields := b.polls - b.Spins
	switch {
	case yields <= 0:
		return Spinning
	case yields%yieldsPerClock != 0:
		return Yielding
	case b.since.IsZero():
		b.since = time.Now()
		return Yielding
	case yields < b.MinYields || time.Since(b.since) <= b.YieldFor:
		return Yielding
	}
	b.polls-- // so that it stays at this stage
	return Parking
}

// After is Next for a poll that moved nothing. After any other it starts again, with Spinning.
func (b *Backoff) After(moved bool) Stage {
	if moved {
		b.Reset()
		return Spinning
	}
	return b.Next()
}

// Since returns when the clock was first read since Reset, or the zero time.
func (b *Backoff) Since() time.Time { return b.since }

// Nap returns how long a parked waiter should sleep when no descriptor will wake
// it: a sixteenth of the time waited, which bounds the latency that naps add.
func (b *Backoff) Nap() time.Duration { return Nap(b.since) }

// Nap is [Backoff.Nap] for a wait that began at a given time.
func Nap(since time.Time) time.Duration {
	return min(max(time.Since(since)/16, ShortestNap), LongestNap)
}

// Idle is Next for a waiter that has no descriptors: it yields or naps itself.
func (b *Backoff) Idle() {
	switch b.Next() {
	case Spinning:
	case Yielding:
		runtime.Gosched()
	case Parking:
		time.Sleep(b.Nap())
	}
}

// Until calls try until it is done or fails, or ctx ends. It is for set-up, not
// for the data path.
func Until(ctx context.Context, try func() (done bool, err error)) error {
	for backoff := (Backoff{}); ; backoff.Idle() {
		if done, err := try(); done || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
}

// Finish polls conn until r, which is posted on it, is done.
func Finish(ctx context.Context, conn transport.Conn, r *transport.Request) error {
	return Until(ctx, func() (_ bool, err error) {
		for moved := true; moved && !r.Done && err == nil; {
			moved, err = conn.Poll()
		}
		if r.Done {
			return true, nil
		}
		return false, err
	})
}

// Ended is a context that has ended. Under it, a Close waits for nothing.
var Ended = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()
