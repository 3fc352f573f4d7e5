package exec

import (
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/control"
)

// stall tells the control plane about a wait that is making no progress, so that
// it can compare calls with the peer and find the rank that is late.
type stall struct {
	*driver
	peer          int
	since, latest time.Time
}

const (
	stallEvery = 250 * time.Millisecond

	// stallGrace is how long past the timeout the control plane has to name a rank.
	stallGrace = 2 * time.Second
)

func (d *driver) stall(since time.Time, peer int) stall {
	if d.journal != nil {
		d.journal.awaited.Store(int32(peer) + 1)
	}
	return stall{d, peer, since, since}
}

func (s *stall) report() {
	if time.Since(s.latest) < stallEvery {
		return
	}
	s.latest = time.Now()
	waited := s.latest.Sub(s.since)
	if s.peer != s.Rank {
		report := control.Stall{Call: s.call.String(), Peers: []int{s.peer}, Waited: waited, Timeout: s.ownTimeout}
		if s.journal != nil {
			report.Seq = s.journal.Started()
		}
		s.Group.Stalled(report)
	}
	if timeout, name := control.Limit(s.ownTimeout, s.Timeout); waited-stallGrace > timeout { // a sum would overflow for the longest timeouts
		s.Group.Abort(fmt.Errorf("%v made no progress in %v (%s), waiting for rank %d", s.call, timeout, name, s.peer))
	}
}

func (s *stall) end() {
	if s.journal != nil {
		s.journal.awaited.Store(0)
	}
}
