package sched

// Topology is what the planner has decided about a job's hosts and channels.
type Topology struct {
	// Hosts come in any order. NewLayout brings those of a rack together.
	Hosts []Host

	// Shares gives each channel's part of the data. Keep their sum small: a tile is
	// cut into a multiple of it. Small calls use only the first channels.
	Shares []int

	// Levels describes the groups above the hosts, widest first: sites, then racks.
	Levels []Link

	Network Link // between two hosts of a rack; its MBs is unused
	RDMA    bool // the network costs the processor little
}

// Link is what is known of a kind of link. Zero means unknown.
type Link struct {
	MBs   int64 // each way, between one group and the rest
	HopNs int64 // for a small message to cross it
}

// Host is the ranks that share a set of network ports.
type Host struct {
	Ranks  []int // in ring order, with those of a NUMA node side by side
	Shared bool  // they share a region

	Location []int   // its group at each of Topology.Levels
	PortMBs  []int64 // each port's rate each way; one port at least
	Owners   []Owner // by channel
}

// Owner is where a channel enters and leaves a host.
type Owner struct {
	Local int // index in Host.Ranks
	Port  int // index in Host.PortMBs
}

// NoChannel marks a message that the plan ties to no port: one inside a host, or
// of an algorithm that does not know of hosts.
const NoChannel = -1

// shmGroups cuts the host's ranks into those that share a region.
func (h *Host) shmGroups() [][]int {
	if h.Shared {
		return [][]int{h.Ranks}
	}
	groups := make([][]int, len(h.Ranks))
	for i := range groups {
		groups[i] = h.Ranks[i : i+1]
	}
	return groups
}

// MBs is the rate of all the host's ports.
func (h *Host) MBs() (sum int64) {
	for _, mbs := range h.PortMBs {
		sum += mbs
	}
	return sum
}
