package engine

import (
	"maps"
	"slices"

	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

// These report on a communicator, and may be called from any goroutine.

func (c *Comm) Host(rank int) string          { return c.group.Host(rank) }
func (c *Comm) ID(rank int) int               { return c.group.ID(rank) }
func (c *Comm) Waiting() int                  { return c.group.Waiting() }
func (c *Comm) Planner() *plan.Planner        { return c.planner }
func (c *Comm) Meter() *exec.Meter            { return &c.env.Meter }
func (c *Comm) Links() []*link.Link           { return c.env.Links.Connected() }
func (c *Comm) Totals() (calls, bytes uint64) { return c.executor.Journal.Totals() }

// LocalRank counts the ranks before this one on its host.
func (c *Comm) LocalRank(rank int) (before int) {
	for other := range rank {
		if c.planner.SameHost(other, rank) {
			before++
		}
	}
	return before
}

// Addr returns the best address of a rank's control listeners, if it has any.
func (c *Comm) Addr(rank int) string {
	if addrs := c.group.Addrs(rank); len(addrs) > 0 {
		return addrs[0].String()
	}
	return ""
}

// PointToPoint yields the totals of the sends, and of the receives, of each peer so far.
func (c *Comm) PointToPoint(yield func(peer int, totals exec.Totals) bool) { c.messages.Totals(yield) }

func (c *Comm) DeviceCounters() map[string]map[string]uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.env.Closed.Load() {
		return nil
	}
	counters := map[string]map[string]uint64{}
	for _, name := range c.node.Registry.Names() {
		if m, ok := c.node.Registry.Endpoint(name).(transport.DeviceMeter); ok {
			maps.Copy(counters, m.DeviceCounters())
		}
	}
	return counters
}

// Transport names the transport in use with a peer, or is empty before the
// first connection to it.
func (c *Comm) Transport(peer int) string {
	if local, _ := c.planner.ShmGroup(c.Rank()); peer != c.Rank() && slices.Contains(local, peer) {
		return exec.SharedMemory
	}
	for _, l := range c.env.Links.Connected() {
		if l.Peer == peer {
			return l.Transport
		}
	}
	return ""
}
