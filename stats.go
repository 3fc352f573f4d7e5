package weft

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/weftccl/weft/transport"
)

// Stats is what a communicator has done since it was made.
type Stats struct {
	// ID is this rank's [Member] ID.
	ID int

	// Calls counts the collectives. Bytes adds up their sizes: the length of a
	// reduction or broadcast, and otherwise of one rank's block. A call with uneven
	// blocks shows its bytes in Peers only.
	Calls, Bytes uint64

	// Algorithms counts the calls by collective and algorithm, as in
	// Algorithms["AllReduce"]["ring"]. An AllReduce that worked straight on buffers
	// from Alloc counts as "mapped".
	Algorithms map[string]map[string]uint64

	// GPUPaths counts the calls on a Stream by the path that they took: "staged", "pinned",
	// "peer" or "gpudirect". Fused calls count as one.
	GPUPaths map[string]uint64

	// Peers lists, by rank, those that this rank has had a connection to or has
	// waited for.
	Peers []PeerStats

	// DeviceCounters holds the RDMA adapters' own counters, by device and name.
	// They count the traffic of every process.
	DeviceCounters map[string]map[string]uint64
}

// PeerStats is this rank's dealings with one other.
type PeerStats struct {
	Rank int
	ID   int // see [Member]
	Host string

	// Calls and Bytes count the sends and receives, plain and tagged.
	Calls, Bytes uint64

	// Waited is the time that calls have waited for this peer, leaving out the
	// first few microseconds of each wait.
	Waited time.Duration

	// Devices is the traffic on connections. Collectives inside a host mostly use
	// shared memory directly, and do not show here.
	Devices []DeviceStats
}

// DeviceStats is the traffic with one peer over one device.
type DeviceStats struct {
	Transport, Device string
	Sent, Received    uint64 // bytes
	Reconnects        uint64
	Damaged           uint64 // records that arrived damaged, and were sent again
}

// Stats may be called at any time, from any goroutine.
func (c *Comm) Stats() Stats {
	if c.isNil() {
		return Stats{}
	}
	e := c.engine
	peers := map[int]*PeerStats{}
	peer := func(rank int) *PeerStats {
		if peers[rank] == nil {
			peers[rank] = &PeerStats{Rank: rank, ID: e.ID(rank), Host: e.Host(rank)}
		}
		return peers[rank]
	}
	for rank, waited := range e.Meter().Waits() {
		peer(rank).Waited = waited
	}
	for rank, totals := range e.PointToPoint {
		peer(rank).Calls += totals.Calls
		peer(rank).Bytes += totals.Bytes
	}
	for _, l := range e.Links() {
		if m, ok := l.Conn.(transport.Meter); ok {
			for _, t := range m.Traffic() {
				peer(l.Peer).add(l.Transport, t)
			}
		}
	}

	s := Stats{ID: e.ID(e.Rank()), Algorithms: e.Meter().Algorithms(), GPUPaths: e.Meter().GPUPaths(), DeviceCounters: e.DeviceCounters()}
	s.Calls, s.Bytes = e.Totals()
	for _, rank := range slices.Sorted(maps.Keys(peers)) {
		s.Peers = append(s.Peers, *peers[rank])
	}
	return s
}

// add keeps Devices sorted, with one entry for each.
func (p *PeerStats) add(transportName string, t transport.Traffic) {
	device := DeviceStats{Transport: transportName, Device: t.Device}
	i, found := slices.BinarySearchFunc(p.Devices, device, func(a, b DeviceStats) int {
		return cmp.Or(cmp.Compare(a.Transport, b.Transport), cmp.Compare(a.Device, b.Device))
	})
	if !found {
		p.Devices = slices.Insert(p.Devices, i, device)
	}
	sum := &p.Devices[i]
	sum.Sent += t.Sent
	sum.Received += t.Received
	sum.Reconnects += t.Reconnects
	sum.Damaged += t.Damaged
}
