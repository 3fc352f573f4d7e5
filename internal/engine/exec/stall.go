package exec

import (
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/hostshm"
)

// stall tells the control plane about a wait that is making no progress, so that
// it can compare calls with the peer and find the rank that is late.
type stall struct {
	*driver
	peer          int
	since, latest time.Time
	region        *hostshm.Region // nil unless it sleeps there
}

const (
	stallEvery = 250 * time.Millisecond

	// stallGrace is how long past the timeout the control plane has to name a rank.
	stallGrace = 2 * time.Second
)

func (d *driver) stall(since time.Time, peer int) stall {
	d.journal.awaited.Store(int32(peer) + 1)
	return stall{driver: d, peer: peer, since: since, latest: since}
}

func (s *stall) report() {
	if time.Since(s.latest) < stallEvery {
		return
	}
	s.latest = time.Now()
	report := control.Stall{Seq: s.journal.Started(), Call: s.call.String(), Waited: s.latest.Sub(s.since), Timeout: s.ownTimeout}
	if s.region != nil {
		report.Behind = s.region.Ahead()
	}
	s.reportStall(report, s.peer)
}

func (s *stall) end() { s.journal.awaited.Store(0) }

// reportStall is for a wait on one peer, which may be this rank or Any.
func (e *Env) reportStall(s control.Stall, peer int) {
	if peer != Any {
		s.Peers = []int{peer}
	}
	if peer != e.Rank || s.Seq == 0 {
		e.Group.Stalled(s)
	}
	if timeout, name := control.Limit(s.Timeout, e.Timeout); s.Waited-stallGrace > timeout { // a sum would overflow for the longest timeouts
		e.Group.Abort(fmt.Errorf("%v made no progress in %v (%s), waiting for rank %d", s.Call, timeout, name, peer))
	}
}
