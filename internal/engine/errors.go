package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftccl/weft/internal/base/errs"
)

// ErrClosed is the error of a call on a closed communicator.
var ErrClosed = errs.ErrClosed

var (
	errOverlap = errors.New("weft: overlapping blocking collectives: another goroutine is in one on this communicator; " +
		"use the Start calls from one goroutine, or give each goroutine its own communicator with Split")
	errClosedInCall = errors.New("it closed the communicator with a call still open")
)

// abandon breaks the communicator over a call whose context has ended. The peers
// cannot finish that call, and must not take the next one for it.
func (c *Comm) abandon(ctx context.Context, call Signature) error {
	err := ctx.Err()
	if cause := context.Cause(ctx); !errors.Is(cause, err) {
		err = fmt.Errorf("%w: %w", err, cause)
	} else {
		err = cause
	}
	return c.giveUp(fmt.Errorf("gave up %v: %w", call, err))
}

// giveUp breaks the communicator over a failure on this rank.
func (c *Comm) giveUp(cause error) error {
	c.group.Abort(cause)
	return fmt.Errorf("weft: rank %d: %w", c.rank, cause)
}

// mismatch explains a tag from peer that is not the current collective's.
func (c *Comm) mismatch(peer int) error {
	if err := c.group.Mismatch(c.journal.started.Load(), peer); err != nil {
		return err
	}
	return c.disagree(peer, c.journal.last.String(), "a different call, this one or an earlier one that its log no longer holds")
}

// disagree breaks the communicator over two calls that do not match.
func (c *Comm) disagree(peer int, mine, theirs string) error {
	err := &errs.MismatchError{Ranks: [2]int{c.rank, peer}, Calls: [2]string{mine, theirs}}
	if peer < c.rank {
		err = &errs.MismatchError{Ranks: [2]int{peer, c.rank}, Calls: [2]string{theirs, mine}}
	}
	c.group.Fail(err)
	return err
}
