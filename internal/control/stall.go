package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/rendezvous"
	"github.com/weftccl/weft/internal/host/secure"
)

// Stall describes a wait that is making no progress.
type Stall struct {
	Seq    uint64 // the collective's number; 0 for any other wait
	Call   string
	Peers  []int // the ranks that have yet to do their part
	Waited time.Duration

	Timeout time.Duration // the call's own, or 0

	// Behind is how many ranks are waiting for the same peer ahead of this one, as those of a region do.
	Behind int
}

// Limit returns the timeout that applies to a call, and its name for messages.
func Limit(own, group time.Duration) (timeout time.Duration, name string) {
	if own != 0 {
		return own, "the call's timeout"
	}
	return group, "WEFT_TIMEOUT"
}

const (
	// maxAsked is how many of a stall's peers are asked, since each takes a
	// connection. The others are seen by their own neighbours.
	maxAsked = 4

	// maxAskers is, for the same reason, how many of the ranks that wait for one peer ask it.
	maxAskers = 16

	// A rank that closed may have left data on its way here. The longer grace is
	// for one known to have made the call.
	shortGrace, longGrace = 200 * time.Millisecond, 3 * time.Second

	// waitChainTime is how long the search for a late rank may take.
	waitChainTime = time.Second

	// Beyond these first ranks, only those that wait on a late rank warn of it.
	maxWarningRanks = 16
)

// stalls finds out why a wait makes no progress.
type stalls struct {
	*reports
	unresponsive func(peer int) error
	checked      map[int]uint64 // the query that each peer was sent after a death

	asked     map[int]time.Time
	awaited   map[int]time.Time // when a wait outside the collectives last named each peer
	reminders [2]reminder       // for other waits, and for collectives
	followed  time.Time         // when this rank last followed a wait chain

	probing
}

type reminder struct {
	rendezvous.Reminder
	began time.Time
}

func newStalls(p *reports, unresponsive func(peer int) error) *stalls {
	return &stalls{reports: p, unresponsive: unresponsive, asked: map[int]time.Time{}, awaited: map[int]time.Time{}, checked: map[int]uint64{}}
}

// Stalled is called about four times a second while a wait makes no progress,
// and does not block. It compares calls with other ranks and warns of late
// ones. It fails the group if an awaited rank has closed, or at the timeout.
func (d *stalls) Stalled(s Stall) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stalled(s)
}

// Departed returns an error once a member has closed and its last data has had time
// to come. It does not block, and does not fail the group.
func (d *stalls) Departed(peer int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case peer == d.rank || d.Fault() != nil:
	case d.left(peer) && time.Since(d.gone[peer].when) >= shortGrace:
		return d.rankError(peer, d.gone[peer].cause)
	case !d.left(peer) && d.someLeft: // a member that closes tells only those that it is linked to
		if cause := d.refusing(peer); cause != nil {
			return d.rankError(peer, cause)
		}
		if time.Since(d.asked[peer]) >= time.Second {
			d.asked[peer] = time.Now()
			d.query(peer, latest, 0)
		}
	}
	return nil
}

// WaitContext returns a context for a wait that is part of no call. Like a
// call, that wait warns of a late peer, and fails the group at the timeout. The
// context ends once over, which runs on another goroutine, says so.
func (d *stalls) WaitContext(ctx context.Context, wait Stall, over func() bool) (context.Context, context.CancelFunc) {
	const looksPerStall = 5
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		began := time.Now()
		for looks := 1; !over() && secure.Sleep(ctx, stallPeriod/looksPerStall); looks++ {
			if looks%looksPerStall == 0 {
				wait.Waited = time.Since(began)
				d.Stalled(wait)
			}
		}
	}()
	return ctx, cancel
}

func (d *stalls) stalled(s Stall) {
	if d.Err() != nil {
		return
	}
	// Each rank starts after itself, which spreads the questions out.
	s.Peers = slices.DeleteFunc(slices.Clone(s.Peers), func(peer int) bool { return peer == d.rank })
	slices.SortFunc(s.Peers, func(a, b int) int { return (a-d.rank+d.size)%d.size - (b-d.rank+d.size)%d.size })
	if s.Seq != 0 && s.Seq != d.stalledSeq {
		d.stalledSeq = s.Seq
		clear(d.late)
	}
	timeout, name := Limit(s.Timeout, d.timeout)
	d.queryPeers(s, timeout)
	d.checkDepartures(s)
	if d.Err() != nil {
		return
	}
	d.warn(s, timeout)
	if s.Waited < timeout {
		return
	}
	cause := fmt.Sprintf("rank %d waited for %v (%s) in %s", d.shown(d.rank), timeout, name, s.Call)
	switch {
	case len(s.Peers) == 0:
		d.blame(d.rank, errors.New(cause))
	case s.Waited < timeout+waitChainTime:
		d.followWaitChain(s.Peers, s.Seq, cause)
	default:
		d.blame(s.Peers[0], fmt.Errorf("%s, and the ranks that it waits on are waiting too; they may be deadlocked", cause))
	}
}

func (d *stalls) checkDepartures(s Stall) {
	for _, peer := range s.Peers {
		gone := d.gone[peer]
		grace := shortGrace
		if gone.orderly && s.Seq != 0 && d.theirs[peer].started >= s.Seq {
			grace = longGrace
		}
		if d.exit.death != nil {
			grace = max(grace, deathGrace)
		}
		var cause error
		if d.left(peer) && min(s.Waited, time.Since(gone.when)) >= grace {
			cause = gone.cause
		} else if !d.left(peer) && (d.someLeft || d.exit.death != nil || d.engine == nil) {
			// A member that closes tells only those that it is linked to, and one that dies
			// during Join may have no link. Shrink does not go by this.
			cause = d.refusing(peer)
		}
		if cause != nil {
			d.blame(peer, fmt.Errorf("%w, while rank %d waits for it in %s", cause, d.shown(d.rank), s.Call))
		}
	}
}

// queryPeers is sparing, since a stall may be nothing but a busy machine.
func (d *stalls) queryPeers(s Stall, timeout time.Duration) {
	query := func(peer int, period time.Duration) {
		if d.gone[peer].orderly || time.Since(d.asked[peer]) >= period {
			d.asked[peer] = time.Now()
			d.query(peer, cmp.Or(s.Seq, latest), briefHistory)
		}
	}
	// Only asking shows who else has gone, and whether a peer that is about to be blamed made another call.
	asks := s.Behind < maxAskers || d.someLeft || d.exit.death != nil || s.Waited >= timeout
	for _, peer := range s.Peers[:min(len(s.Peers), maxAsked)] {
		if s.Seq == 0 {
			d.awaited[peer] = time.Now()
		}
		if asks && (s.Seq == 0 || d.theirs[peer].last < s.Seq) {
			query(peer, min(s.Waited/2, 1500*time.Millisecond))
		}
	}
	// The neighbours tell of late ranks that this one does not wait on directly.
	if period := min(time.Duration(8+d.size)*time.Second/32, 5*time.Second); s.Seq != 0 && s.Waited >= period {
		for _, peer := range d.neighbours {
			query(peer, max(period, min(s.Waited/4, 1500*time.Millisecond)))
		}
	}
}

func (d *stalls) warn(s Stall, timeout time.Duration) {
	r := &d.reminders[min(s.Seq, 1)]
	// Several waits may share a reminder, which follows the one that began last.
	if began := time.Now().Add(-s.Waited); began.Sub(r.began) > 2*stallPeriod {
		*r = reminder{began: began}
	}
	if !r.Due(min(s.Waited, time.Since(r.began)), timeout) {
		return
	}
	var late []int
	direct := s.Seq == 0 && s.Call != barrierCall // this rank waits on a late one itself
	for _, seen := range d.lateRanks() {
		if seen.started < s.Seq && seen.rank != d.rank {
			late = append(late, seen.rank)
			direct = direct || slices.Contains(s.Peers, seen.rank)
		}
	}
	if (!direct || s.Behind >= maxAskers) && d.rank >= maxWarningRanks {
		return
	}
	slices.Sort(late)
	text := s.Call + " is making no progress"
	if len(late) > 0 {
		text = fmt.Sprintf("%s is waiting: not yet reached by %s", s.Call, human.Ranks(late))
	} else if len(s.Peers) > 0 {
		var shown []int
		for _, peer := range s.Peers {
			shown = append(shown, d.shown(peer))
		}
		slices.Sort(shown)
		text = fmt.Sprintf("%s is waiting for %s", s.Call, human.Ranks(shown))
	}
	if len(late) == 0 {
		late = s.Peers
	}
	d.log.Warn(text+d.asMembers(late), "waited", s.Waited.Round(100*time.Millisecond), "timeout", timeout)
}

// followWaitChain follows who waits on whom. The rank at the end, which waits on
// nobody, names itself, unless it has stopped answering.
func (d *stalls) followWaitChain(peers []int, seq uint64, cause string) {
	if time.Since(d.followed) < stallPeriod/2 {
		return
	}
	d.followed = time.Now()
	for _, peer := range peers[:min(len(peers), maxAsked)] {
		if peer == d.rank {
			continue
		}
		if err := d.unresponsive(peer); err != nil {
			d.blame(peer, fmt.Errorf("%s, and %w", cause, err))
			return
		}
		d.send(peer, d.message(kindWaitChain).Uint(seq).Text(clip(cause)))
	}
}

func (d *stalls) receiveWaitChain(r *wire.Reader) {
	seq, cause := r.Uint(), r.Text()
	if r.Err() != nil {
		return
	}
	var started uint64
	var waitingOn []int
	if d.engine != nil {
		started, waitingOn = d.engine.Progress()
	}
	if len(waitingOn) == 0 {
		maps.DeleteFunc(d.awaited, func(_ int, when time.Time) bool { return time.Since(when) > 2*stallPeriod })
		waitingOn = slices.Sorted(maps.Keys(d.awaited))
	}
	switch {
	case len(waitingOn) > 0:
		d.followWaitChain(waitingOn, seq, cause)
	case seq == 0 || started < seq:
		d.blame(d.rank, fmt.Errorf("it is late: %s, a call that this rank has not reached", cause))
	}
}
