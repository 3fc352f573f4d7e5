package plan

import (
	"cmp"
	"slices"

	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/sched"
)

// summary is a whole job, as the planner sees it.
type summary struct {
	ranks    []RankInfo
	hosts    []host    // in order of their lowest rank
	access   []*access // by rank
	channels []channel
	parted   bool
	load     load
}

type host struct {
	id uint64
	sched.Host
}

// summarize finds the hosts, places and orders their ranks, and plans the channels.
func summarize(ranks []RankInfo, parent *Planner) summary {
	s := summary{ranks: ranks, hosts: findHosts(ranks)}
	if parent != nil {
		s.load = parent.load
	} else {
		s.load = heaviestLoad(ranks)
		for _, h := range s.hosts {
			guessNodes(ranks, h.Ranks)
		}
	}
	var distinct []*access
	s.access, distinct = findAccess(ranks, s.hosts)
	if s.groupsByCore() {
		s.hosts[0].Ranks = slices.Concat(byCore(s.hosts[0].Ranks, s.load.cores)...)
	} else {
		for _, h := range s.hosts {
			orderRanks(ranks, h.Ranks, len(s.hosts) > 1)
		}
	}
	s.channels = planChannels(s.largestHost().Ranks, s.access, distinct)
	s.parted = parted(distinct)
	return s
}

func findHosts(ranks []RankInfo) (hosts []host) {
	index := map[uint64]int{}
	for rank, r := range ranks {
		if _, known := index[r.Host]; !known {
			index[r.Host] = len(hosts)
			hosts = append(hosts, host{r.Host, sched.Host{Shared: true}})
		}
		h := &hosts[index[r.Host]]
		h.Ranks = append(h.Ranks, rank)
		h.Shared = h.Shared && r.Shm // if one of them cannot share memory, none does
	}
	return hosts
}

func (s summary) largestHost() host {
	return slices.MaxFunc(s.hosts, func(a, b host) int { return cmp.Compare(len(a.Ranks), len(b.Ranks)) })
}

// shmGroups returns the ranks that share a region, and the lone ones.
func (s summary) shmGroups() [][]int {
	var groups [][]int
	for _, h := range s.hosts {
		if h.Shared {
			groups = append(groups, h.Ranks)
		} else {
			groups = slices.AppendSeq(groups, slices.Chunk(h.Ranks, 1))
		}
	}
	return groups
}

// groupsByCore reports whether the ranks of a core go side by side, so that most of
// the ring's hops stay in one cache. Which ranks those are is known only where the
// job is all of one oversubscribed host, and no rank is pinned to a node of its own.
func (s summary) groupsByCore() bool {
	return tuning.GroupByCore.On() && s.load.oversubscribed() &&
		s.load.ranks == len(s.ranks) && len(s.hosts) == 1 && s.hosts[0].Shared &&
		!slices.ContainsFunc(s.ranks, func(r RankInfo) bool { return r.Pinned && r.Node != s.ranks[0].Node })
}

func (s summary) machines() sched.Machines {
	m := sched.Machines{Hosts: len(s.hosts), MostOnHost: len(s.largestHost().Ranks), Oversubscribed: s.load.oversubscribed()}
	m.SpareCores = s.load.spare(s.load.cores)
	all := make([]int, len(s.ranks))
	for rank := range all {
		all[rank] = rank
	}
	m.CoreGroups = byCore(all, max(1, min(s.load.cores, len(all)/2))) // of at least two ranks each
	return m
}

// topology gives the channels their owners, and lays the hosts out in the fabric.
func (s summary) topology(f Fabric) sched.Topology {
	t := sched.Topology{Levels: f.levels(s.hosts), RDMA: !slices.ContainsFunc(s.ranks, func(r RankInfo) bool {
		return r.Hardware == nil || !r.Hardware.RDMA
	})}
	for _, c := range s.channels {
		t.Shares = append(t.Shares, int(c.share))
	}
	for _, h := range s.hosts {
		s.assignChannels(&h.Host, int64(f.Hosts[h.id].MBs))
		t.Network.HopNs = max(t.Network.HopNs, int64(f.Hosts[h.id].Latency))
		t.Hosts = append(t.Hosts, h.Host)
	}
	return t
}

// assignChannels fills in a host's owners and rates. To package sched, the rails of a
// channel are one port.
func (s summary) assignChannels(h *sched.Host, measuredMBs int64) {
	var ports []rails
	var shares []int64 // by port
	var total, sum int64
	lacking := false
	for i, local := range chooseOwners(s.channels, h.Ranks, s.access) {
		c := s.channels[i]
		if !slices.Contains(ports, c.rails) {
			mbs := s.access[h.Ranks[local]].mbs(c.rails)
			ports = append(ports, c.rails)
			shares = append(shares, c.share)
			h.PortMBs = append(h.PortMBs, mbs)
			total += mbs
			sum += c.share
			lacking = lacking || mbs == 0
		}
		h.Owners = append(h.Owners, sched.Owner{Local: local, Port: slices.Index(ports, c.rails)})
	}
	if lacking || measuredMBs > 0 { // only the total is known
		first := h.Ranks[0]
		total = cmp.Or(measuredMBs, total, s.access[first].mbs(s.access[first].has), int64(s.ranks[first].NetMBs))
		for port, share := range shares {
			h.PortMBs[port] = (total*share + sum - 1) / sum
		}
	}
}
