package control

import (
	"context"
	"errors"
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

// barrier passes payloads up the tree and down again, so no member can be more
// than one barrier ahead. Each is a rank and its bytes; a list of them is their
// concatenation.
type barrier struct {
	*member
	onStall func(Stall)

	running  bool
	gathered map[int][]byte // by child
	answer   *answer        // the parent's
}

type answer struct {
	ok       bool // or else the parent gave up
	payloads []byte
}

func (b *barrier) receivePayloads(peer, kind int, r *wire.Reader) {
	switch {
	case kind == kindResult && peer == overlay.Parent(b.rank):
		b.answer = &answer{ok: r.Bool(), payloads: r.Rest()}
	case kind == kindGather && overlay.Parent(peer) == b.rank:
		b.gathered[peer] = r.Rest()
	default:
		r.Reject()
	}
}

// Exchange is a barrier that hands every member the non-empty payloads of all, by
// rank. Members call it in the same order, one call at a time. It can succeed on
// a group that another member has broken since getting through.
func (b *barrier) Exchange(ctx context.Context, payload []byte) (map[int][]byte, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.running {
		return nil, errors.New("two exchanges overlap on one group")
	}
	b.running = true
	children := overlay.Children(b.rank, b.size)
	result, err := b.gatherAndWait(ctx, payload, children)
	b.running = false
	b.answer = nil

	if !b.closed {
		msg := append(b.message(kindResult).Bool(err == nil), result...)
		for _, child := range children {
			b.send(child, msg)
		}
	}
	if err != nil {
		b.fail(err)
		return nil, err
	}
	payloads := map[int][]byte{}
	for r := wire.Read(result); len(r.Rest()) > 0; {
		rank := r.Below(b.size)
		payloads[rank] = r.Bytes()
		if r.Err() != nil {
			b.blame(b.rank, r.Err())
			return nil, b.Err()
		}
	}
	return payloads, nil
}

func (b *barrier) gatherAndWait(ctx context.Context, payload []byte, children []int) ([]byte, error) {
	began := time.Now()
	waitFor := func(peers []int, heard func(peer int) bool) {
		over := func() bool {
			peers = slices.DeleteFunc(peers, heard)
			return len(peers) == 0 || b.Fault() != nil
		}
		for !b.await(ctx, stallPeriod, over) {
			if ctx.Err() != nil {
				b.blame(b.rank, context.Cause(ctx))
			}
			b.onStall(Stall{Call: barrierCall, Peers: peers, Waited: time.Since(began)})
		}
	}

	waitFor(slices.Clone(children), func(child int) bool { return b.gathered[child] != nil })
	if err := b.Fault(); err != nil {
		return nil, err
	}
	var payloads wire.Message
	if len(payload) > 0 {
		payloads = payloads.Int(b.rank).Bytes(payload)
	}
	for _, child := range children {
		payloads = append(payloads, b.gathered[child]...)
	}
	clear(b.gathered)
	if b.rank == 0 {
		return payloads, nil
	}

	parent := overlay.Parent(b.rank)
	b.send(parent, append(b.message(kindGather), payloads...))
	succeeded := func(int) bool { return b.answer != nil && b.answer.ok }
	waitFor([]int{parent}, succeeded)
	b.await(ctx, resultGrace, func() bool {
		return b.answer != nil || b.closed || b.left(parent) || b.states[parent] != mesh.Up || b.refusing(parent) != nil
	})
	if !succeeded(parent) {
		return nil, b.Fault()
	}
	return b.answer.payloads, nil
}
