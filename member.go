package weft

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/weftccl/weft/internal/control"
)

// Member is the process behind a rank.
type Member struct {
	// ID is its rank at Join, or the next unused number if it came by [JoinRunning].
	// It is the same in every communicator that comes of Split, Shrink or Grow.
	ID int

	Host string

	// LocalRank numbers this communicator's ranks on that host, from 0.
	LocalRank int
}

// Member describes a rank. For one that c does not have, ID and LocalRank are -1.
func (c *Comm) Member(rank int) Member {
	if rank < 0 || rank >= c.Size() {
		return Member{ID: -1, LocalRank: -1}
	}
	return Member{ID: c.engine.ID(rank), Host: c.engine.Host(rank), LocalRank: c.engine.LocalRank(rank)}
}

// Addr returns a rank's address, as host:port, which a newcomer can use as its
// Config.Addr while that rank runs. It is empty if there is none.
func (c *Comm) Addr(rank int) string {
	if rank < 0 || rank >= c.Size() {
		return ""
	}
	return c.engine.Addr(rank)
}

// Waiting returns how many processes wait in [JoinRunning]. It does not block, and
// is no collective: news reaches the ranks at different times, so they must agree
// before they call Grow, by a broadcast for instance.
func (c *Comm) Waiting() int {
	if c.isNil() {
		return 0
	}
	return c.engine.Waiting()
}

// Grow is a collective that waits for n processes in [JoinRunning], and returns a
// new communicator in which they follow the members. c must still be closed, and
// like one that has been shrunk, it cannot shrink or grow again.
//
// A newcomer that dies or freezes is left out, and Grow waits for another. If too
// few have come when ctx ends on any rank, Grow fails on all, and c is as it was,
// provided that all have called Grow within 3 s of that.
//
// Members that are lost, before or during the call, are left out as by [Comm.Shrink].
// Grow then returns the survivors alone if too few newcomers come, or if some of the
// survivors called Shrink.
func (c *Comm) Grow(ctx context.Context, n int) (*Comm, error) {
	err := c.usable(ctx)
	if err == nil && (n < 0 || n > control.MaxWaiting) {
		err = fmt.Errorf("cannot take %d newcomers: choose from 0 to %d", n, control.MaxWaiting)
	}
	if err != nil {
		return nil, &ArgumentError{Call: "Grow", Err: err}
	}
	return wrap(c.engine.Grow(ctx, n))
}

// newcomerLog gives each record the "rank" that Join's have, which is the member's
// ID, once there is one.
type newcomerLog struct {
	slog.Handler
	id *atomic.Pointer[int]
}

func (l newcomerLog) Handle(ctx context.Context, r slog.Record) error {
	rank := slog.String("rank", "newcomer")
	if id := l.id.Load(); id != nil {
		rank = slog.Int("rank", *id)
	}
	return l.Handler.WithAttrs([]slog.Attr{rank}).Handle(ctx, r)
}

func (l newcomerLog) WithAttrs(attrs []slog.Attr) slog.Handler {
	return newcomerLog{l.Handler.WithAttrs(attrs), l.id}
}

func (l newcomerLog) WithGroup(name string) slog.Handler {
	return newcomerLog{l.Handler.WithGroup(name), l.id}
}
