package control

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/human"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/agree"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
)

func (g *Group) machine() *agree.Machine {
	if g.agreement == nil {
		g.agreement = agree.New(g.rank, g.size, func(to int, msg []byte) {
			g.send(to, append(g.message(kindAgree), msg...))
		})
	}
	return g.agreement
}

func (g *Group) receiveAgreement(peer int, msg []byte, r *wire.Reader) {
	if g.machine().Receive(peer, msg) != nil {
		r.Reject()
	}
	g.agreement.Relay()
}

// Shrink returns a group of the members that are left, in their old order. It
// leaves out those that have died or closed, those that any caller lists, and,
// if the rest are a majority, those that do not answer. All others must call
// it. It works on a failed group, and leaves g as it is, to be closed. After an
// error it may be called again.
func (g *Group) Shrink(ctx context.Context, exclude []int) (*Group, error) {
	for _, rank := range exclude {
		if rank < 0 || rank >= g.size {
			return nil, fmt.Errorf("cannot exclude rank %d: the ranks are 0 to %d", rank, g.size-1)
		}
	}
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	switch {
	case g.shrunk:
		return nil, errors.New("this communicator has been shrunk already; shrink the one that came of it")
	case g.shrinking:
		return nil, errors.New("two calls to Shrink overlap")
	}
	g.shrinking = true
	defer func() { g.shrinking = false }()
	for _, rank := range exclude {
		g.machine().Drop(rank, agree.Gone)
	}
	survivors, err := g.agree(ctx)
	if err != nil {
		return nil, err
	}
	g.shrunk = true
	return g.child("shrink", 0, survivors), nil
}

func (g *Group) agree(ctx context.Context) ([]int, error) {
	timeout, began := g.job.cfg.Timeout, time.Now()
	ticker := time.NewTicker(stallPeriod)
	defer ticker.Stop()
	var reminder rendezvous.Reminder
	for m := g.machine(); !g.closed; g.sleep(ctx.Done(), ticker.C) {
		g.dropLost()
		if survivors, err := m.Step(); survivors != nil || err != nil {
			return survivors, err
		}
		g.watch(m.Neighbours()...)

		waiting := "Shrink is waiting for " + human.Ranks(m.Awaited()) + ", or for ranks that are awaited there"
		switch waited := time.Since(began); {
		case ctx.Err() != nil:
			return nil, fmt.Errorf("%s: %w", waiting, context.Cause(ctx))
		case waited >= timeout:
			return nil, fmt.Errorf("%s: %w after %v (WEFT_TIMEOUT)", waiting, context.DeadlineExceeded, timeout)
		case reminder.Due(waited, timeout):
			g.job.cfg.Log.Warn(waiting, "waited", waited.Round(time.Second))
		}
	}
	return nil, errs.ErrClosed
}

// dropLost goes by how things stand now, so a rank that was silent and has come
// back stays in.
func (g *Group) dropLost() {
	for peer := range g.gone {
		g.agreement.Drop(peer, agree.Gone)
	}
	for rank, l := range g.job.losses {
		if peer := g.rankOf(rank); peer >= 0 && l.state == mesh.Silent {
			g.agreement.Drop(peer, agree.Unreachable)
		} else if peer >= 0 {
			g.agreement.Drop(peer, agree.Gone)
		}
	}
}
