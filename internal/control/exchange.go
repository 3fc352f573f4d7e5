package control

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/overlay"
)

const (
	barrierCall = "the setting up of a communicator"
	stallPeriod = 250 * time.Millisecond

	// resultGrace is how long a result that may be on its way is waited for after
	// a failure. The first rank out of a barrier must not be able to fail it for
	// the rest by what it does next.
	resultGrace = 500 * time.Millisecond
)

// exchange is the state of the barrier in progress. Notes go up the tree and
// come down again, so no member can be more than one barrier ahead. Each is a
// rank and its bytes; a list of them is their concatenation.
type exchange struct {
	running  bool
	gathered map[int][]byte // by child
	result   []byte
	answered bool // the parent has sent the result, or given up
	finished bool // it was the result
}

func (g *Group) receiveNotes(peer, kind int, r *wire.Reader) {
	x := &g.exchange
	switch {
	case kind == kindResult && peer == overlay.Parent(g.rank):
		x.answered, x.finished = true, r.Bool()
		x.result = r.Rest()
	case kind == kindGather && overlay.Parent(peer) == g.rank:
		if x.gathered == nil {
			x.gathered = map[int][]byte{}
		}
		x.gathered[peer] = r.Rest()
	default:
		r.Reject()
	}
}

// Exchange is a barrier that hands every member the non-empty notes of all, by
// rank. Members call it in the same order, one call at a time. It can succeed on
// a group that another member has broken since getting through.
func (g *Group) Exchange(ctx context.Context, note []byte) (map[int][]byte, error) {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	x := &g.exchange
	if x.running {
		return nil, errors.New("two exchanges overlap on one group")
	}
	x.running = true
	children := overlay.Children(g.rank, g.size)
	result, err := g.gatherAndWait(ctx, note, children)
	x.running, x.result, x.answered, x.finished = false, nil, false, false

	if !g.closed {
		msg := append(g.message(kindResult).Bool(err == nil), result...)
		for _, child := range children {
			g.send(child, msg)
		}
	}
	if err != nil {
		return nil, err
	}
	notes := map[int][]byte{}
	// The copy leaves the caller free to change what is still queued for sending.
	for r := wire.Read(slices.Clone(result)); len(r.Rest()) > 0; {
		rank := r.Below(g.size)
		if notes[rank] = r.Bytes(); r.Err() != nil {
			g.fail(r.Err(), false)
			return nil, g.Err()
		}
	}
	return notes, nil
}

func (g *Group) gatherAndWait(ctx context.Context, note []byte, children []int) ([]byte, error) {
	x := &g.exchange
	began := time.Now()
	ticker := time.NewTicker(stallPeriod)
	defer ticker.Stop()
	wait := func(peers []int) {
		if ctx.Err() != nil {
			g.fail(g.rankError(g.rank, context.Cause(ctx)), false)
		} else if g.sleep(ctx.Done(), ticker.C) {
			g.stalled(Stall{Call: barrierCall, Peers: peers, Waited: time.Since(began)})
		}
	}

	for g.Err() == nil && len(x.gathered) < len(children) {
		wait(slices.DeleteFunc(slices.Clone(children), func(child int) bool { return x.gathered[child] != nil }))
	}
	if err := g.Err(); err != nil {
		return nil, err
	}
	var notes wire.Message
	if len(note) > 0 {
		notes = notes.Int(g.rank).Bytes(note)
	}
	for _, child := range slices.Sorted(maps.Keys(x.gathered)) {
		notes = append(notes, x.gathered[child]...)
	}
	clear(x.gathered)
	if g.rank == 0 {
		return notes, nil
	}

	parent := overlay.Parent(g.rank)
	g.send(parent, append(g.message(kindGather), notes...))
	for g.Err() == nil && !x.finished {
		wait([]int{parent})
	}
	ticker.Reset(resultGrace)
	for !x.answered && !g.closed && ctx.Err() == nil && g.reachable(parent) && !g.sleep(ctx.Done(), ticker.C) {
	}
	if !x.finished {
		return nil, g.Err()
	}
	return x.result, nil
}

func (g *Group) reachable(peer int) bool {
	_, left := g.gone[peer]
	return !left && g.job.losses[g.jobRank(peer)].state == mesh.Up
}
