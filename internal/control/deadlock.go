package control

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/wait"
)

// A rank that waits long for a message sends a probe to every rank that it waits on,
// and that those wait on, one after another. Any that is not blocked drops it. If it
// comes back, it goes round again. When nothing has changed in between, and every frame
// sent among those ranks has arrived, no call can end their waits. Another goroutine
// still could, so the group fails only if none is at work.

const (
	probeAfter = time.Second // and between a probe's two rounds
	maxNamed   = 8           // calls in the text

	// AnyRank stands for all the ranks in a wait.
	AnyRank = -1
)

// Blocked is what a member's callers are waiting for.
type Blocked struct {
	Waiting bool // a caller is
	Moving  bool // a wait may end with no other rank's help

	Peers      []int // those of the sends and receives
	Open       []int // and of all started ones, since a goroutine may wait for one unseen
	Collective bool  // the latest is stalled too,
	Awaited    int   // on this rank
	Call       string

	Changes  uint64 // grows whenever a wait begins or ends, or data moves
	InFlight uint64 // frames sent less frames received, modulo 2^64
}

// Waiter is an Engine that takes part in the search for deadlocks.
type Waiter interface {
	// Blocked counts the frames to and from the ranks that among accepts. It runs under
	// the group's lock.
	Blocked(among func(rank int) bool) Blocked
}

type probe struct {
	visits   []visit // the first is the origin's
	needed   []int   // ranks that are yet to be visited
	everyone bool    // all are

	checked  int // 0 in the first round; then the place in visits, from 1
	inFlight uint64
	doubtful bool
}

// visit is what a probe found at one rank.
type visit struct {
	rank             int
	changes, started uint64
	collective       bool
	next             int // a rank that it waits on: in the collective, if any
	call             string
	usage            wait.Usage
}

// probing is a member's own part in the search.
type probing struct {
	probed time.Time
	warned uint64 // Changes at the last warning
}

// Stalled is that of stalls, and also looks for a deadlock.
func (g *Group) Stalled(s Stall) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stalled(s)
	if s.Seq == 0 && s.Waited >= probeAfter && time.Since(g.probed) >= min(max(s.Waited/8, probeAfter), 5*probeAfter) {
		g.probed = time.Now()
		g.explore(&probe{})
	}
}

func (g *Group) blocked(among func(int) bool) (b Blocked, stuck bool) {
	if w, ok := g.engine.(Waiter); ok && g.Fault() == nil {
		b = w.Blocked(among)
	}
	return b, b.Waiting && !b.Moving
}

func noRank(int) bool { return false }

func (p *probe) places() map[int]int {
	places := make(map[int]int, len(p.visits))
	for i, v := range p.visits {
		places[v.rank] = i
	}
	return places
}

// explore is this rank's part in the first round.
func (g *Group) explore(p *probe) {
	b, stuck := g.blocked(noRank)
	// A lower rank that sends probes itself will find whatever this one could.
	if !stuck || len(p.visits) > 0 && len(b.Peers) > 0 && g.rank < p.visits[0].rank {
		return
	}
	if b.Collective {
		b.Peers = slices.Insert(b.Peers, 0, b.Awaited)
	}
	if len(b.Peers) == 0 {
		return
	}
	v := visit{rank: g.rank, changes: b.Changes, started: g.started(), collective: b.Collective, next: b.Peers[0], usage: wait.Used()}
	if v.next == AnyRank {
		v.next = g.rank
	}
	if len(p.visits) < maxNamed {
		v.call = clip(b.Call)
	}
	p.visits = append(p.visits, v)
	b.Peers = append(b.Peers, b.Open...)
	p.everyone = p.everyone || slices.Contains(b.Peers, AnyRank)
	places := p.places()
	known := func(rank int) bool { _, ok := places[rank]; return ok || rank == AnyRank }
	p.needed = slices.Compact(slices.Sorted(slices.Values(slices.DeleteFunc(append(p.needed, b.Peers...), known))))
	if len(p.needed) > 0 {
		g.forward(p, p.needed[0])
		return
	}
	// Going down the ranks takes few connections, and ends most probes at once.
	for i := 1; p.everyone && i < g.size; i++ {
		if rank := (g.rank + g.size - i) % g.size; !known(rank) && !g.left(rank) && (!g.someLeft || g.refusing(rank) == nil) {
			g.forward(p, rank)
			return
		}
	}
	if p.collectivesAreStuck(places) {
		p.checked = 1
		time.AfterFunc(probeAfter, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.forward(p, p.visits[0].rank)
		})
	}
}

// collectivesAreStuck reports whether each leads to a rank that has not started it.
// Otherwise its data may be on the way.
func (p *probe) collectivesAreStuck(places map[int]int) bool {
	for _, v := range p.visits {
		at := v
		for steps := 0; v.collective && at.started >= v.started; steps++ {
			if !at.collective || at.started > v.started || steps == len(p.visits) {
				return false
			}
			at = p.visits[places[at.next]]
		}
	}
	return true
}

// confirm is this rank's part in the second round.
func (g *Group) confirm(p *probe) {
	own, places := p.visits[p.checked-1], p.places()
	p.doubtful = p.doubtful || g.waitsElsewhere() || wait.OthersAtWork(own.usage)
	b, stuck := g.blocked(func(rank int) bool { _, ok := places[rank]; return ok })
	if !stuck || own.rank != g.rank || b.Changes != own.changes {
		return
	}
	p.inFlight += b.InFlight
	switch {
	case p.checked < len(p.visits):
		p.checked++
		g.forward(p, p.visits[p.checked-1].rank)
	case p.inFlight != 0:
	case !p.doubtful:
		g.blame(p.verdict(g.size))
	case g.warned != b.Changes:
		g.warned = b.Changes
		g.log.Warn("unless another goroutine or thread ends it, there is a deadlock of " + p.String())
	}
}

// waitsElsewhere reports whether a call is open on another communicator, whose caller may come to this one.
func (g *Group) waitsElsewhere() bool {
	for _, other := range g.job.groups {
		if b, _ := other.blocked(noRank); other != g && (b.Waiting || b.Collective || len(b.Open) > 0) {
			return true
		}
	}
	return false
}

// verdict names a rank on the cycle or, since a wait for any rank needs no cycle, one that has closed.
func (p *probe) verdict(size int) (rank int, cause error) {
	places := p.places()
	at := p.visits[0]
	for range p.visits {
		at = p.visits[places[at.next]]
	}
	for rank := range size {
		if _, visited := places[rank]; p.everyone && at.next == at.rank && !visited {
			return rank, errors.New("it has closed the communicator, which leaves a deadlock of " + p.String())
		}
	}
	return at.rank, errors.New("deadlock of " + p.String() + "; change the order of the calls on one rank, or use the Start calls or a batch")
}

func (p *probe) String() string {
	var ranks []int
	var calls []string
	for _, v := range p.visits {
		ranks = append(ranks, v.rank)
		if v.call != "" {
			calls = append(calls, fmt.Sprintf("rank %d is in %s", v.rank, v.call))
		}
	}
	slices.Sort(ranks)
	return fmt.Sprintf("%s: %s", human.Ranks(ranks), strings.Join(calls, ", "))
}

func (g *Group) forward(p *probe, to int) {
	switch {
	case g.Fault() != nil:
	case to == g.rank:
		g.confirm(p)
	default:
		m := g.message(kindProbe).Int(len(p.visits))
		for _, v := range p.visits {
			m = m.Int(v.rank).Uint(v.changes).Uint(v.started).Bool(v.collective).Int(v.next).Text(v.call)
			m = m.Uint(uint64(v.usage.At)).Uint(uint64(v.usage.CPU))
		}
		m = m.Int(len(p.needed))
		for _, rank := range p.needed {
			m = m.Int(rank)
		}
		g.send(to, m.Bool(p.everyone).Int(p.checked).Uint(p.inFlight).Bool(p.doubtful))
	}
}

func (g *Group) receiveProbe(r *wire.Reader) {
	p := new(probe)
	for range r.Below(g.size + 1) {
		p.visits = append(p.visits, visit{
			rank: r.Below(g.size), changes: r.Uint(), started: r.Uint(), collective: r.Bool(), next: r.Below(g.size), call: clip(r.Text()),
			usage: wait.Usage{At: time.Duration(r.Uint()), CPU: time.Duration(r.Uint())},
		})
	}
	for range r.Below(g.size + 1) {
		p.needed = append(p.needed, r.Below(g.size))
	}
	p.everyone, p.checked = r.Bool(), r.Below(len(p.visits)+1)
	p.inFlight, p.doubtful = r.Uint(), r.Bool()
	switch {
	case r.Err() != nil:
	case p.checked == 0:
		g.explore(p)
	default:
		g.confirm(p)
	}
}
