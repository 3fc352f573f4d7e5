package engine

import (
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/control"
)

// stall tells the control plane about a wait that is making no progress, so that
// it can compare calls with the peer and find the rank that is late.
type stall struct {
	driver        *driver
	peer          int
	since, latest time.Time
}

// stallGrace is how long past the timeout the control plane has to name a rank.
const stallGrace = 2 * time.Second

func (d *driver) stall(since time.Time, peer int) stall {
	if d.call.kind() < Send {
		d.comm.awaited.Store(int32(peer) + 1)
	}
	return stall{d, peer, since, since}
}

func (s *stall) report() {
	now := time.Now()
	if now.Sub(s.latest) < stallEvery {
		return
	}
	s.latest = now
	c, call, waited := s.driver.comm, s.driver.call, now.Sub(s.since)
	if s.peer != c.rank {
		report := control.Stall{Call: call.String(), Peers: []int{s.peer}, Waited: waited}
		if call.kind() < Send {
			report.Seq = c.journal.started.Load()
		}
		c.group.Stalled(report)
	}
	if waited-stallGrace > c.node.timeout { // a sum would overflow for the longest timeouts
		c.group.Abort(fmt.Errorf("%v made no progress in %v (WEFT_TIMEOUT), waiting for rank %d", call, c.node.timeout, s.peer))
	}
}

func (s *stall) end() {
	if s.driver.call.kind() < Send {
		s.driver.comm.awaited.Store(0)
	}
}
