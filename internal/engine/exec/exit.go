package exec

import (
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/sched"
)

// A rank that has died may have done its part first, so a call stops only once it
// is found to need more of it. Package control's exit.go has the other half.

// admit returns the reason not to start a call, if there is one.
func (d *driver) admit() error {
	if err := d.stopped(); err != nil {
		return err
	}
	fault := d.Group.Fault()
	if fault == nil {
		return nil
	}
	w := control.Wait{Seq: d.journal.Started() + 1, Peer: d.Rank}
	if !d.startedFirst(d.Rank, fault) && d.Group.CanFinish(w) {
		return nil
	}
	return d.Group.GiveUp(w.Seq)
}

// outlive returns the group's error unless the current call, which has waited for
// peer since the given time, may finish in spite of its fault.
func (d *driver) outlive(fault error, peer int, since time.Time) error {
	w := control.Wait{Seq: d.seq(), Peer: peer, PeerFirst: d.startedFirst(peer, fault)}
	if !since.IsZero() {
		w.Stalled = time.Since(since)
	}
	if d.Group.CanFinish(w) {
		return nil
	}
	return d.Group.GiveUp(w.Seq)
}

// startedFirst reports whether rank must have started the current collective for
// the rank at fault to finish it.
func (d *driver) startedFirst(rank int, fault error) bool {
	switch sched.Collective(d.call.Kind()) {
	case sched.Broadcast, sched.Scatter:
		return rank == d.call.Root()
	case sched.Reduce, sched.Gather:
		death, ok := fault.(*errs.RankError) //nolint:errorlint // a cause may be another group's failure
		return !ok || death.Rank == d.call.Root()
	default:
		return true
	}
}

// seq returns the number of the current collective, or 0 outside the collectives.
func (d *driver) seq() uint64 {
	if d.journal == nil {
		return 0
	}
	return d.journal.Started()
}
