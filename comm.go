package weft

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/engine"
)

// Comm is one rank's end of a communicator: a group of ranks that call
// collectives together. A nil one has no ranks, and its calls fail.
type Comm struct{ engine *engine.Comm }

func (c *Comm) isNil() bool { return c == nil || c.engine == nil }

// Rank returns this rank's number, from 0, or -1 for a nil communicator.
func (c *Comm) Rank() int {
	if c.isNil() {
		return -1
	}
	return c.engine.Rank()
}

// Size returns the number of ranks.
func (c *Comm) Size() int {
	if c.isNil() {
		return 0
	}
	return c.engine.Size()
}

// Transport names the transport in use with a peer. It is empty while the two
// have not needed one.
func (c *Comm) Transport(peer int) string {
	if c.isNil() {
		return ""
	}
	return c.engine.Transport(peer)
}

// Timeout returns how long a call with no timeout of its own waits for a late rank.
func (c *Comm) Timeout() time.Duration {
	if c.isNil() {
		return 0
	}
	return c.engine.Timeout()
}

// SharesGPU reports whether ranks of this host run their calls on one GPU, on which
// processes take turns. The first long call on a stream finds that out.
func (c *Comm) SharesGPU() bool { return !c.isNil() && c.engine.SharesGPU() }

// Split is a collective that gives each rank a new communicator of the ranks
// that passed the same color, numbered in order of key and then of old rank.
// A negative color gives a nil communicator. The new one works and closes
// independently of c.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	if err := c.usable(ctx); err != nil {
		return nil, &ArgumentError{Call: "Split", Err: err}
	}
	return wrap(c.engine.Split(ctx, color, key))
}

// Subgroup returns a communicator of the listed ranks of c, numbered in that order.
// Only they call it, with the same list. Unlike [Comm.Split] it is no collective of c,
// and works even if c is broken. The new one works and closes independently of c.
func (c *Comm) Subgroup(ctx context.Context, ranks ...int) (*Comm, error) {
	err := c.usable(ctx)
	if err == nil {
		err = c.checkMembers(ranks)
	}
	if err != nil {
		return nil, &ArgumentError{Call: "Subgroup", Err: err}
	}
	return wrap(c.engine.Subgroup(ctx, ranks))
}

func (c *Comm) checkMembers(ranks []int) error {
	listed := map[int]bool{}
	for _, rank := range ranks {
		if rank < 0 || rank >= c.Size() || listed[rank] {
			return fmt.Errorf("cannot take rank %d: list some of the ranks 0 to %d, each once", rank, c.Size()-1)
		}
		listed[rank] = true
	}
	if !listed[c.Rank()] {
		return fmt.Errorf("rank %d is not listed; only the members call it", c.Rank())
	}
	return nil
}

// Shrink gives the surviving ranks a new communicator, in their old order. It
// works whether or not c is broken. All the survivors call it; they agree to
// leave out the ranks found dead and those that any of them lists. Ranks that
// are merely unreachable are left out only by a majority of c, or when listed, so
// list those only if they are known not to be running. c must still be closed.
func (c *Comm) Shrink(ctx context.Context, exclude ...int) (*Comm, error) {
	if err := c.usable(ctx); err != nil {
		return nil, &ArgumentError{Call: "Shrink", Err: err}
	}
	for _, rank := range exclude {
		if rank < 0 || rank >= c.Size() {
			return nil, &ArgumentError{Call: "Shrink", Err: fmt.Errorf("cannot exclude rank %d: the ranks are 0 to %d", rank, c.Size()-1)}
		}
	}
	return wrap(c.engine.Shrink(ctx, exclude))
}

func wrap(e *engine.Comm, err error) (*Comm, error) {
	if e == nil {
		return nil, err
	}
	return &Comm{e}, nil
}

// Abort breaks the communicator at once, without waiting for any peer. Calls on
// every rank then fail with a [*RankError] that names this rank and cause.
func (c *Comm) Abort(cause error) {
	if cause == nil {
		cause = errors.New("aborted")
	}
	if !c.isNil() {
		c.engine.Abort(cause)
	}
}

// Close releases the communicator. It is no collective: a rank may close while
// others are still finishing their last call. Calls still open on this rank fail
// with [ErrClosed]. Closing again, or closing nil, does nothing.
//
// Unless a call has failed, Close first waits, as a call would, until what this rank
// sent has reached its peers. It returns an error if that may not have happened, and
// a [*MismatchError] on at least one rank if the ranks' last calls differed or a
// [Send] was never received.
func (c *Comm) Close() error {
	if c.isNil() {
		return nil
	}
	return c.engine.Close()
}
