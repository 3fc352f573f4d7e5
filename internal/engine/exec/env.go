package exec

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/link"
)

// Group is what running a call needs from a control.Group.
type Group interface {
	ID(rank int) int
	Fault() error
	Died(peer int) bool
	Finished(peer int) bool
	Departed(peer int) error
	CanFinish(control.Wait) bool
	GiveUp(seq uint64) error
	Abort(cause error)
	Fail(err error)
	Blame(peer int, cause error, over func() bool) error
	Mismatch(seq uint64, peer int, over func() bool) error
	Stalled(control.Stall)
}

// Env is what all the calls of one communicator share.
type Env struct {
	Rank, Size int
	Group      Group
	Links      *link.Table
	Workers    Workers
	Timeout    time.Duration
	Log        *slog.Logger
	Trace      *trace.Writer // may be nil
	ID         uint64        // tells the communicators of a trace apart

	Oversubscribed bool
	SharesRuntime  bool  // a waiting goroutine may keep a needed one from running
	PreferredCPU   int   // see wait.Home
	SameCore       []int // the other ranks that are known to prefer it
	Throttled      bool  // by a CPU quota that is too small for every rank to spin

	// Abandoned says that the caller no longer counts on the calls so far: one has
	// failed, or the caller has aborted or shrunk the communicator.
	Abandoned atomic.Bool

	Closed atomic.Bool
	Meter  Meter
}

// Background counts the goroutines of this process that run started calls. While
// there are any, a waiting rank lets other goroutines run.
var Background atomic.Int32

var errClosedInCall = errors.New("it closed the communicator with a call still open")

// Abandon breaks the communicator over a call whose context has ended. The peers
// cannot finish that call, and must not take the next one for it.
func (e *Env) Abandon(ctx context.Context, call Signature) error {
	return e.giveUp(gaveUp(ctx, call))
}

// gaveUp describes a call whose context has ended.
func gaveUp(ctx context.Context, call fmt.Stringer) error {
	err := context.Cause(ctx)
	if !errors.Is(err, ctx.Err()) {
		err = fmt.Errorf("%w: %w", ctx.Err(), err)
	}
	return fmt.Errorf("gave up %v: %w", call, err)
}

// giveUp breaks the communicator over a failure on this rank.
func (e *Env) giveUp(cause error) error {
	e.Group.Abort(cause)
	return e.onThisRank(cause)
}

func (e *Env) onThisRank(cause error) error {
	return fmt.Errorf("weft: rank %d%s: %w", e.Rank, errs.Member(e.Rank, e.Group.ID(e.Rank)), cause)
}

// disagree breaks the communicator over two calls that do not match.
func (e *Env) disagree(peer int, mine, theirs string) error {
	err := errs.Mismatch(e.Rank, mine, peer, theirs)
	e.Group.Fail(err)
	return err
}
