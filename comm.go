package weft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"unsafe"

	"github.com/weftccl/weft/internal/engine"
)

// Comm is one rank's end of a communicator: a group of ranks that call
// collectives together.
type Comm struct{ engine *engine.Comm }

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int { return c.engine.Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.engine.Size() }

// Transport names the transport in use with a peer. It is empty while the two
// have not needed one.
func (c *Comm) Transport(peer int) string { return c.engine.Transport(peer) }

// Split is a collective that gives each rank a new communicator of the ranks
// that passed the same color, numbered in order of key and then of old rank.
// A negative color gives a nil communicator. The new one works and closes
// independently of c.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	if err := c.usable(ctx); err != nil {
		return nil, fmt.Errorf("weft: Split: %w", err)
	}
	return wrap(c.engine.Split(ctx, color, key))
}

// Shrink gives the surviving ranks a new communicator, in their old order. It
// works whether or not c is broken. All the survivors call it; they agree to
// leave out the ranks found dead and those that any of them lists. Ranks that
// are merely unreachable are left out only by a majority, or when listed.
// c must still be closed.
func (c *Comm) Shrink(ctx context.Context, exclude ...int) (*Comm, error) {
	if err := c.usable(ctx); err != nil {
		return nil, fmt.Errorf("weft: Shrink: %w", err)
	}
	return wrap(c.engine.Shrink(ctx, exclude))
}

func wrap(e *engine.Comm, err error) (*Comm, error) {
	if e == nil {
		return nil, public(err)
	}
	return &Comm{e}, nil
}

// Abort breaks the communicator at once, without waiting for any peer. Calls on
// every rank then fail with a [*RankError] that names this rank and cause.
func (c *Comm) Abort(cause error) {
	if cause == nil {
		cause = errors.New("aborted")
	}
	if c != nil && c.engine != nil {
		c.engine.Abort(cause)
	}
}

// Close releases the communicator. It is no collective: a rank may close while
// others are still finishing their last call. Calls still open on this rank fail
// with [ErrClosed]. Closing again, or closing nil, does nothing.
func (c *Comm) Close() error {
	if c == nil || c.engine == nil {
		return nil
	}
	return c.engine.Close()
}

// Register lets RDMA adapters use buf, and any part of it, without a copy,
// until the result is closed. No call may be using buf then. Where no transport
// needs registration, it does nothing.
func Register[T Elem](c *Comm, buf []T) (io.Closer, error) {
	if err := c.usable(context.Background()); err != nil {
		return nil, fmt.Errorf("weft: Register: %w", err)
	}
	b := bufferOf(buf)
	return c.engine.Register(unsafe.Slice((*byte)(b.data), b.len*int(elemOf[T]().size)))
}

// Alloc returns n zeroed elements that RDMA adapters and the other ranks of this
// host reach without a copy. It is no collective. On one host, an AllReduce of
// 1 MiB or more on c works straight on the ranks' buffers when all of them, inputs
// and outputs, lie in such memory. If it fails, they become ordinary memory.
//
// The memory lasts until free is closed, even past c.Close. No call may be using
// it then. A slice kept longer is ordinary memory that has lost its contents.
func Alloc[T Elem](c *Comm, n int) (buf []T, free io.Closer, err error) {
	if err := c.usable(context.Background()); err != nil {
		return nil, nil, fmt.Errorf("weft: Alloc: %w", err)
	}
	size := int(elemOf[T]().size)
	if n < 0 || n > math.MaxInt/size {
		return nil, nil, fmt.Errorf("weft: Alloc: %d is no possible number of elements", n)
	}
	bytes, free, err := c.engine.Alloc(n * size)
	if err != nil {
		return nil, nil, err
	}
	return unsafe.Slice((*T)(bufferOf(bytes).data), n), free, nil
}
