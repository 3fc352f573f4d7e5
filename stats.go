package weft

import "time"

// Stats is what a communicator has done since it was made.
type Stats struct {
	// Calls counts the collectives. Bytes adds up their sizes: the length of a
	// reduction or broadcast, and otherwise of one rank's block. An AllToAllV
	// shows in Peers only.
	Calls, Bytes uint64

	// Algorithms counts the calls by collective and algorithm, as in
	// Algorithms["AllReduce"]["ring"].
	Algorithms map[string]map[string]uint64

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
	Host string

	// Calls and Bytes count Send and Recv.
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
}

// Stats may be called at any time, from any goroutine.
func (c *Comm) Stats() Stats {
	if c.isNil() {
		return Stats{}
	}
	from := c.engine.Stats()
	stats := Stats{Calls: from.Calls, Bytes: from.Bytes, Algorithms: from.Algorithms, DeviceCounters: from.DeviceCounters}
	for _, p := range from.Peers {
		peer := PeerStats{Rank: p.Rank, Host: p.Host, Calls: p.Calls, Bytes: p.Bytes, Waited: p.Waited}
		for _, t := range p.Traffic {
			peer.Devices = append(peer.Devices, DeviceStats{t.Transport, t.Device, t.Sent, t.Received, t.Reconnects})
		}
		stats.Peers = append(stats.Peers, peer)
	}
	return stats
}
