package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

const (
	// latest, as the number of a call, means the last one started.
	latest = math.MaxUint64

	briefHistory = 8
	fullHistory  = 1024

	// Ranks pass on this many late ranks, for this long after each was seen.
	maxLate  = 256
	lateLife = time.Minute
)

// reports compares this rank's calls with those of its peers.
type reports struct {
	*member
	engine Engine // nil until Attach

	queries uint64
	theirs  map[int]report // the latest from each peer

	stalledSeq uint64 // the latest collective to stall
	late       map[int]lateRank
}

// report is a member's account of its calls.
type report struct {
	query   uint64 // the number of the query that it answers
	started uint64
	last    uint64   // the number of the last of calls
	calls   []string // oldest first
	late    []lateRank
}

// lateRank says how many calls a rank had started, and when.
type lateRank struct {
	rank    int
	started uint64
	when    time.Time
}

func newReports(m *member) *reports {
	return &reports{member: m, theirs: map[int]report{}, late: map[int]lateRank{}}
}

// describe reports up to depth calls that end at seq, or at the last one started.
func (p *reports) describe(seq uint64, depth int) (r report) {
	if p.engine == nil {
		return r
	}
	r.started, _ = p.engine.Progress()
	r.last = min(seq, r.started)
	for n := r.last; n > 0 && len(r.calls) < depth; n-- {
		text, ok := p.engine.Call(n)
		if !ok {
			break
		}
		r.calls = append(r.calls, clip(text))
	}
	slices.Reverse(r.calls)
	return r
}

func (r report) appendTo(m wire.Message) wire.Message {
	m = m.Uint(r.query).Uint(r.started).Uint(r.last).Int(len(r.calls))
	for _, call := range r.calls {
		m = m.Text(call)
	}
	m = m.Int(len(r.late))
	for _, s := range r.late {
		m = m.Int(s.rank).Uint(s.started).Int(int(time.Since(s.when).Milliseconds()))
	}
	return m
}

func readReport(r *wire.Reader, size int) report {
	rep := report{query: r.Uint(), started: r.Uint(), last: r.Uint()}
	for range min(r.Count(), fullHistory) {
		rep.calls = append(rep.calls, r.Text())
	}
	for range r.Below(maxLate + 1) {
		s := lateRank{rank: r.Below(size), started: r.Uint()}
		s.when = time.Now().Add(-time.Duration(r.Below(1<<40)) * time.Millisecond)
		rep.late = append(rep.late, s)
	}
	if uint64(len(rep.calls)) > rep.last {
		r.Reject()
	}
	return rep
}

// query asks peer for a report, and returns the number that the answer will have.
// One that has left cannot answer, but its last report may have come before this
// rank's latest calls, so that is compared again.
func (p *reports) query(peer int, seq uint64, depth int) uint64 {
	if p.gone[peer].orderly {
		p.compare(peer, p.theirs[peer])
	}
	p.queries++
	p.send(peer, p.message(kindQuery).Uint(p.queries).Uint(seq).Int(depth))
	return p.queries
}

func (p *reports) receiveQuery(peer int, r *wire.Reader) {
	number, seq := r.Uint(), r.Uint()
	depth := r.Below(fullHistory + 1)
	if p.failure != nil {
		p.sendFailure(peer)
		return
	}
	answer := p.describe(seq, depth)
	answer.query = number
	answer.late = p.lateRanks()
	p.send(peer, answer.appendTo(p.message(kindReport)))
}

func (p *reports) receiveReport(peer int, r *wire.Reader) {
	theirs := readReport(r, p.size)
	if r.Err() != nil || p.Err() != nil || p.gone[peer].orderly {
		return
	}
	for _, seen := range append(theirs.late, lateRank{peer, theirs.started, time.Now()}) {
		// One that has caught up is kept too, to correct older reports elsewhere.
		old, known := p.late[seen.rank]
		if known && cmp.Or(cmp.Compare(seen.started, old.started), seen.when.Compare(old.when)) > 0 ||
			!known && seen.started < p.stalledSeq && len(p.late) < maxLate {
			p.late[seen.rank] = seen
		}
	}
	theirs.late = nil
	p.theirs[peer] = theirs
	// Even a leaving rank's report is compared: if both ranks only sent, nothing
	// else would show that they differed.
	p.compare(peer, theirs)
}

func (p *reports) lateRanks() []lateRank {
	maps.DeleteFunc(p.late, func(_ int, seen lateRank) bool { return time.Since(seen.when) > lateLife })
	return slices.Collect(maps.Values(p.late))
}

// compare fails the group at the earliest call in which peer's report differs
// from this rank's log.
func (p *reports) compare(peer int, theirs report) {
	if p.engine == nil {
		return
	}
	first := theirs.last + 1 - uint64(len(theirs.calls))
	for i, call := range theirs.calls {
		own, ok := p.engine.Call(first + uint64(i))
		if !ok || clip(own) == call {
			continue
		}
		p.fail(errs.Mismatch(p.rank, clip(own), peer, call))
		return
	}
}

// ask queries peer, and reports whether its calls were compared. A starved peer may
// take longer than the limit, so the wait then goes on until over says so, the peer's
// port refuses, or the group has a fault, as it will if the peer stays silent.
func (p *reports) ask(peer int, seq uint64, depth int, limit time.Duration, over func() bool) bool {
	if p.Err() != nil || peer == p.rank {
		return false
	}
	number := p.query(peer, seq, depth)
	answered := func() bool { return p.theirs[peer].query >= number || p.gone[peer].orderly }
	settled := func() bool { return answered() || p.left(peer) || p.Err() != nil }
	for !p.await(context.Background(), limit, settled) && !over() && p.refusing(peer) == nil && p.Fault() == nil {
		limit = stallPeriod / 5
	}
	return answered()
}

// Mismatch says that a message from peer had the wrong tag for call seq. It
// fails the group with the earliest call that differs, and returns the group's
// error. If it finds no difference, it returns nil. over says when the caller can
// wait no longer for a slow peer.
func (p *reports) Mismatch(seq uint64, peer int, over func() bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.ask(peer, cmp.Or(seq, latest), fullHistory, 2*time.Second, over) {
		// The peer may have found the difference and closed, and others may pass it on.
		p.await(context.Background(), 500*time.Millisecond, func() bool { return p.Err() != nil })
	}
	return p.Err()
}

// Blame says that a data connection to peer has failed for good. That is often
// only an effect, so it first asks peer, and waits briefly for the real cause.
// It returns the group's error. over is as for Mismatch.
func (p *reports) Blame(peer int, cause error, over func() bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if errors.Is(cause, syscall.EMFILE) {
		p.blame(p.rank, mesh.ExplainLimit(cause))
	}
	p.ask(peer, latest, briefHistory, 700*time.Millisecond, over)
	// A peer that is closing drops its data connections first.
	p.await(context.Background(), 100*time.Millisecond, func() bool { return p.Err() != nil || p.gone[peer].orderly })
	if p.left(peer) {
		p.blame(peer, fmt.Errorf("%w, while rank %d still needed it", p.gone[peer].cause, p.rank))
	} else {
		p.blame(peer, fmt.Errorf("rank %d lost its connection to it: %w", p.rank, cause))
	}
	return p.Err()
}
