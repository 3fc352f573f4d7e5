package engine

import (
	"maps"
	"slices"
	"time"

	"github.com/weftccl/weft/transport"
)

// Stats is what a communicator has done so far.
type Stats struct {
	Calls, Bytes   uint64 // of collectives; Bytes counts one segment of each
	Algorithms     map[string]map[string]uint64
	Peers          []PeerStats
	DeviceCounters map[string]map[string]uint64
}

// PeerStats is the dealings with one peer.
type PeerStats struct {
	Rank         int
	Host         string
	Calls, Bytes uint64 // of Send and Recv
	Waited       time.Duration
	Traffic      []Traffic
}

// Traffic is what the connections to one peer have moved over one device.
type Traffic struct {
	Transport string
	transport.Traffic
}

// Stats may be called from any goroutine.
func (c *Comm) Stats() Stats {
	peers := map[int]*PeerStats{}
	peer := func(rank int) *PeerStats {
		if peers[rank] == nil {
			peers[rank] = &PeerStats{Rank: rank, Host: c.group.Host(rank)}
		}
		return peers[rank]
	}
	c.meter.mu.Lock()
	for rank, waited := range c.meter.waits {
		peer(rank).Waited = waited
	}
	algorithms := map[string]map[string]uint64{}
	for key, calls := range c.meter.calls {
		if algorithms[key[0]] == nil {
			algorithms[key[0]] = map[string]uint64{}
		}
		algorithms[key[0]][key[1]] = calls.Load()
	}
	c.meter.mu.Unlock()
	for rank, ch := range c.allChannels {
		peer(rank).Calls += ch.calls.Load()
		peer(rank).Bytes += ch.bytes.Load()
	}
	for _, l := range c.links.ready() {
		if m, ok := l.conn.(transport.Meter); ok {
			for _, t := range m.Traffic() {
				peer(l.peer).add(Traffic{l.transport, t})
			}
		}
	}

	s := Stats{Algorithms: algorithms, DeviceCounters: c.deviceCounters()}
	s.Calls, s.Bytes = c.journal.totals()
	for _, rank := range slices.Sorted(maps.Keys(peers)) {
		s.Peers = append(s.Peers, *peers[rank])
	}
	return s
}

// add keeps Traffic sorted, with one entry for each device.
func (p *PeerStats) add(t Traffic) {
	i, found := slices.BinarySearchFunc(p.Traffic, t, func(a, b Traffic) int {
		return slices.Compare([]string{a.Transport, a.Device}, []string{b.Transport, b.Device})
	})
	if !found {
		p.Traffic = slices.Insert(p.Traffic, i, t)
		return
	}
	sum := &p.Traffic[i]
	sum.Sent, sum.Received, sum.Reconnects = sum.Sent+t.Sent, sum.Received+t.Received, sum.Reconnects+t.Reconnects
}

func (c *Comm) deviceCounters() map[string]map[string]uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Load() {
		return nil
	}
	counters := map[string]map[string]uint64{}
	for _, name := range c.node.registry.Names() {
		if m, ok := c.node.registry.Endpoint(name).(transport.DeviceMeter); ok {
			maps.Copy(counters, m.DeviceCounters())
		}
	}
	return counters
}

// Transport names the transport in use with a peer, or is empty before the
// first connection to it.
func (c *Comm) Transport(peer int) string {
	if peer != c.rank && slices.Contains(c.executor.seats, peer) {
		return sharedMemory
	}
	for _, l := range c.links.ready() {
		if l.peer == peer {
			return l.transport
		}
	}
	return ""
}
