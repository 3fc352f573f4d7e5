package control

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/human"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/rendezvous"
)

// Stall describes a wait that is making no progress.
type Stall struct {
	Seq    uint64 // the collective's number; 0 for any other wait
	Call   string
	Peers  []int // the ranks that have yet to do their part
	Waited time.Duration
}

const (
	// maxAsked is how many of a stall's peers are asked, since each takes a
	// connection. The others are seen by their own neighbours.
	maxAsked = 4

	// Ranks pass on this many sightings of late ranks, for this long.
	maxSightings = 256
	sightingLife = time.Minute

	// A rank that closed may have left data on its way here. The longer grace is
	// for one known to have made the call.
	shortGrace, longGrace = 200 * time.Millisecond, 3 * time.Second

	// chaseTime is how long the search for a late rank may take.
	chaseTime = time.Second

	// Beyond these first ranks, only those that wait on a late rank warn of it.
	chattyRanks = 16
)

// sighting says how many calls a late rank had started, and when.
type sighting struct {
	rank    int
	started uint64
	when    time.Time
}

// inquiry is what a group has learnt by asking about stalls.
type inquiry struct {
	queries uint64
	asked   map[int]time.Time
	reports map[int]report // the latest from each peer

	seq  uint64 // the latest collective to stall
	late map[int]sighting

	awaited   map[int]time.Time // when a wait outside the collectives last named each peer
	reminders [2]reminder       // for other waits, and for collectives
	chased    time.Time         // when this rank last passed a chase on
}

type reminder struct {
	rendezvous.Reminder
	began time.Time
}

func (q *inquiry) note(peer int, theirs report) {
	if q.reports == nil {
		q.reports, q.late = map[int]report{}, map[int]sighting{}
	}
	for _, s := range append(theirs.late, sighting{peer, theirs.started, time.Now()}) {
		// One that has caught up is kept too, to correct older sightings elsewhere.
		old, known := q.late[s.rank]
		if known && cmp.Or(cmp.Compare(s.started, old.started), s.when.Compare(old.when)) > 0 ||
			!known && s.started < q.seq && len(q.late) < maxSightings {
			q.late[s.rank] = s
		}
	}
	if theirs.late = nil; theirs.query == 0 || theirs.query > q.reports[peer].query {
		q.reports[peer] = theirs
	}
}

func (q *inquiry) sightings() []sighting {
	maps.DeleteFunc(q.late, func(_ int, s sighting) bool { return time.Since(s.when) > sightingLife })
	return slices.Collect(maps.Values(q.late))
}

// Stalled is called about four times a second while a wait makes no progress,
// and does not block. It compares calls with other ranks and warns of late
// ones. It fails the group if an awaited rank has closed, or at the timeout.
func (g *Group) Stalled(s Stall) {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	g.stalled(s)
}

func (g *Group) stalled(s Stall) {
	if g.Err() != nil {
		return
	}
	// Each rank starts after itself, which spreads the questions out.
	s.Peers = slices.DeleteFunc(slices.Clone(s.Peers), func(peer int) bool { return peer == g.rank })
	slices.SortFunc(s.Peers, func(a, b int) int { return (a-g.rank+g.size)%g.size - (b-g.rank+g.size)%g.size })
	if q := &g.inquiry; s.Seq != 0 && s.Seq != q.seq {
		q.seq = s.Seq
		clear(q.late)
	}
	if g.checkDepartures(s) {
		return
	}
	g.askAround(s)
	g.warn(s)

	timeout := g.job.cfg.Timeout
	if s.Waited < timeout {
		return
	}
	cause := fmt.Sprintf("rank %d waited for %v (WEFT_TIMEOUT) in %s", g.rank, timeout, s.Call)
	switch {
	case len(s.Peers) == 0:
		g.fail(errors.New(cause), false)
	case s.Waited < timeout+chaseTime:
		g.chase(s.Peers, s.Seq, cause)
	default:
		g.fail(g.rankError(s.Peers[0], fmt.Errorf("%s, and the ranks that it waits on are waiting too; they may be deadlocked", cause)), false)
	}
}

func (g *Group) checkDepartures(s Stall) (failed bool) {
	for _, peer := range s.Peers {
		d, left := g.gone[peer]
		if !left {
			continue
		}
		grace := shortGrace
		if d.orderly && s.Seq != 0 && g.inquiry.reports[peer].started >= s.Seq {
			grace = longGrace
		}
		if min(s.Waited, time.Since(d.when)) >= grace {
			g.fail(g.rankError(peer, fmt.Errorf("%w, while rank %d waits for it in %s", d.cause, g.rank, s.Call)), false)
			return true
		}
	}
	return false
}

// askAround is sparing, since a stall may be nothing but a busy machine.
func (g *Group) askAround(s Stall) {
	q := &g.inquiry
	if q.asked == nil {
		q.asked, q.awaited = map[int]time.Time{}, map[int]time.Time{}
	}
	ask := func(peer int, period time.Duration) {
		// A parting report came before this call did, so it is compared again.
		if theirs := q.reports[peer]; g.gone[peer].orderly {
			g.tell(func(Engine) { g.compare(peer, theirs) })
		} else if time.Since(q.asked[peer]) >= period {
			q.asked[peer] = time.Now()
			g.query(peer, cmp.Or(s.Seq, latest), briefHistory)
		}
	}
	for _, peer := range s.Peers[:min(len(s.Peers), maxAsked)] {
		if s.Seq == 0 {
			q.awaited[peer] = time.Now()
		}
		if s.Seq == 0 || q.reports[peer].last < s.Seq {
			ask(peer, min(s.Waited/2, 1500*time.Millisecond))
		}
	}
	// The neighbours tell of late ranks that this one does not wait on directly.
	if period := min(time.Duration(8+g.size)*time.Second/32, 5*time.Second); s.Seq != 0 && s.Waited >= period {
		for _, peer := range g.neighbours {
			ask(peer, max(period, min(s.Waited/4, 1500*time.Millisecond)))
		}
	}
}

func (g *Group) warn(s Stall) {
	q := &g.inquiry
	r := &q.reminders[min(s.Seq, 1)]
	// Several waits may share a reminder, which follows the one that began last.
	if began := time.Now().Add(-s.Waited); began.Sub(r.began) > 2*stallPeriod {
		*r = reminder{began: began}
	}
	if !r.Due(min(s.Waited, time.Since(r.began)), g.job.cfg.Timeout) {
		return
	}
	var late []int
	witness := s.Seq == 0 && s.Call != barrierCall
	for _, seen := range q.sightings() {
		if seen.started < s.Seq && seen.rank != g.rank {
			late = append(late, seen.rank)
			witness = witness || slices.Contains(s.Peers, seen.rank)
		}
	}
	if !witness && g.rank >= chattyRanks {
		return
	}
	text := s.Call + " is making no progress"
	if slices.Sort(late); len(late) > 0 {
		text = fmt.Sprintf("%s is waiting: not yet reached by %s", s.Call, human.Ranks(late))
	} else if len(s.Peers) > 0 {
		text = fmt.Sprintf("%s is waiting for %s", s.Call, human.Ranks(slices.Sorted(slices.Values(s.Peers))))
	}
	g.job.cfg.Log.Warn(text, "waited", s.Waited.Round(100*time.Millisecond), "timeout", g.job.cfg.Timeout)
}

// chase follows who waits on whom. The rank at the end, which waits on nobody,
// names itself, unless it has stopped answering.
func (g *Group) chase(peers []int, seq uint64, cause string) {
	if time.Since(g.inquiry.chased) < stallPeriod/2 {
		return
	}
	g.inquiry.chased = time.Now()
	for _, peer := range peers[:min(len(peers), maxAsked)] {
		if peer == g.rank {
			continue
		}
		if err := g.job.node.Unresponsive(g.jobRank(peer)); err != nil {
			g.fail(g.rankError(peer, fmt.Errorf("%s, and %w", cause, err)), false)
			return
		}
		g.send(peer, g.message(kindChase).Uint(seq).Text(clip(cause)))
	}
}

func (g *Group) receiveChase(r *wire.Reader) {
	seq, cause := r.Uint(), r.Text()
	if r.Err() != nil {
		return
	}
	e := g.engine
	g.callbacks.Go(func() {
		var started uint64
		var waitingOn []int
		if e != nil {
			started, waitingOn = e.Progress()
		}
		g.job.mu.Lock()
		defer g.job.mu.Unlock()
		if len(waitingOn) == 0 {
			maps.DeleteFunc(g.inquiry.awaited, func(_ int, when time.Time) bool { return time.Since(when) > 2*stallPeriod })
			waitingOn = slices.Sorted(maps.Keys(g.inquiry.awaited))
		}
		switch {
		case len(waitingOn) > 0:
			g.chase(waitingOn, seq, cause)
		case seq == 0 || started < seq:
			g.fail(fmt.Errorf("it is late: %s, a call that this rank has not reached", cause), false)
		}
	})
}
