package control

import (
	"math"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/errs"

	"github.com/weftccl/weft/internal/base/wire"
)

const (
	// latest, as the number of a call, means the last one started.
	latest = math.MaxUint64

	briefHistory = 8
	fullHistory  = 1024

	newsPatience = 500 * time.Millisecond
)

// report is a member's account of its calls.
type report struct {
	query   uint64 // the number of the query that it answers
	started uint64
	last    uint64   // the number of the last of calls
	calls   []string // oldest first
	late    []sighting
}

// describe reports up to depth calls that end at seq, or at the last one started.
// It takes job.mu, and releases it before it calls the engine.
func (g *Group) describe(seq uint64, depth int) report {
	e := g.attached()
	if e == nil {
		return report{}
	}
	var r report
	r.started, _ = e.Progress()
	r.last = min(seq, r.started)
	for n := r.last; n > 0 && len(r.calls) < depth; n-- {
		text, ok := e.Call(n)
		if !ok {
			break
		}
		r.calls = append(r.calls, clip(text))
	}
	slices.Reverse(r.calls)
	return r
}

func (g *Group) attached() Engine {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	return g.engine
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
	for range r.Below(maxSightings + 1) {
		s := sighting{rank: r.Below(size), started: r.Uint()}
		s.when = time.Now().Add(-time.Duration(r.Below(1<<40)) * time.Millisecond)
		rep.late = append(rep.late, s)
	}
	if uint64(len(rep.calls)) > rep.last {
		r.Reject()
	}
	return rep
}

// query asks peer for a report, and returns the number that the answer will have.
func (g *Group) query(peer int, seq uint64, depth int) uint64 {
	g.inquiry.queries++
	g.send(peer, g.message(kindQuery).Uint(g.inquiry.queries).Uint(seq).Int(depth))
	return g.inquiry.queries
}

func (g *Group) receiveQuery(peer int, r *wire.Reader) {
	number, seq, depth := r.Uint(), r.Uint(), r.Below(fullHistory+1)
	if g.failure != nil {
		g.sendFailure(peer)
		return
	}
	g.callbacks.Go(func() {
		answer := g.describe(seq, depth)
		g.job.mu.Lock()
		defer g.job.mu.Unlock()
		answer.query, answer.late = number, g.inquiry.sightings()
		g.send(peer, answer.appendTo(g.message(kindReport)))
	})
}

func (g *Group) receiveReport(peer int, r *wire.Reader) {
	theirs := readReport(r, g.size)
	if r.Err() != nil || g.Err() != nil || g.gone[peer].orderly {
		return
	}
	g.inquiry.note(peer, theirs)
	// Even a parting report is compared: if both ranks only sent, nothing else
	// would show that they differed.
	if len(theirs.calls) > 0 && g.engine != nil {
		g.tell(func(Engine) { g.compare(peer, theirs) })
	}
}

// ask takes job.mu, queries peer and waits for the answer. From a peer that has
// left, that is its parting report.
func (g *Group) ask(peer int, seq uint64, depth int, patience time.Duration) (theirs report, ok bool) {
	alarm := time.NewTimer(patience)
	defer alarm.Stop()
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	if g.Err() != nil || peer == g.rank {
		return report{}, false
	}
	number := g.query(peer, seq, depth)
	for g.Err() == nil {
		theirs = g.inquiry.reports[peer]
		if d, left := g.gone[peer]; left || theirs.query >= number {
			return theirs, !left || d.orderly
		}
		if g.sleep(nil, alarm.C) {
			break
		}
	}
	return report{}, false
}

// compare fails the group at the earliest call in which peer's report differs
// from this rank's log. It takes job.mu.
func (g *Group) compare(peer int, theirs report) {
	e := g.attached()
	if e == nil {
		return
	}
	first := theirs.last + 1 - uint64(len(theirs.calls))
	for i, call := range theirs.calls {
		own, ok := e.Call(first + uint64(i))
		if own = clip(own); !ok || own == call {
			continue
		}
		err := &errs.MismatchError{Ranks: [2]int{g.rank, peer}, Calls: [2]string{own, call}}
		if peer < g.rank {
			slices.Reverse(err.Ranks[:])
			slices.Reverse(err.Calls[:])
		}
		g.Fail(err)
		return
	}
}

// Mismatch says that a message from peer had the wrong tag for call seq. It
// fails the group with the earliest call that differs, and returns the group's
// error. If it finds no difference in a bounded time, it returns nil.
func (g *Group) Mismatch(seq uint64, peer int) error {
	if seq == 0 {
		seq = latest
	}
	if theirs, ok := g.ask(peer, seq, fullHistory, 2*time.Second); ok {
		g.compare(peer, theirs)
		return g.Err()
	}
	// The peer may have found the difference and closed, and its news come by others.
	select {
	case <-g.done:
	case <-time.After(newsPatience):
	}
	return g.Err()
}
