package plan

import (
	"cmp"
	"slices"

	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/sched"
)

// summary is a whole job, as the planner sees it.
type summary struct {
	ranks  []RankInfo
	hosts  []host // in order of their lowest rank
	netMBs uint32 // of the slowest host; zero means unknown
	load   load
}

type host struct {
	ranks  []int  // by position, then by rank
	netMBs uint32 // the most that any of them reports
	noShm  bool   // one of them cannot share memory, so none does
}

func summarize(ranks []RankInfo) summary {
	s := summary{ranks: ranks, load: heaviestLoad(ranks)}
	index := map[uint64]int{}
	for rank, r := range ranks {
		if _, known := index[r.Host]; !known {
			index[r.Host] = len(s.hosts)
			s.hosts = append(s.hosts, host{})
		}
		h := &s.hosts[index[r.Host]]
		h.ranks = append(h.ranks, rank)
		h.netMBs = max(h.netMBs, r.NetMBs)
		h.noShm = h.noShm || !r.Shm
	}
	s.netMBs = s.hosts[0].netMBs
	for _, h := range s.hosts {
		slices.SortStableFunc(h.ranks, func(a, b int) int { return cmp.Compare(ranks[a].Position, ranks[b].Position) })
		s.netMBs = min(s.netMBs, h.netMBs)
	}
	return s
}

// shmGroups returns the ranks in ring order, cut into those that share a region.
// The ring enters each host once.
func (s summary) shmGroups() [][]int {
	if s.groupsByCore() {
		return [][]int{slices.Concat(byCore(s.hosts[0].ranks, s.load.cores)...)}
	}
	var groups [][]int
	for _, h := range s.hosts {
		if h.noShm {
			groups = slices.AppendSeq(groups, slices.Chunk(h.ranks, 1))
		} else {
			groups = append(groups, h.ranks)
		}
	}
	return groups
}

// groupsByCore reports whether the ranks of a core go side by side, so that most of
// the ring's hops stay in one cache. Which ranks those are is known only where the
// job is all of one oversubscribed host, and no rank has a position of its own.
func (s summary) groupsByCore() bool {
	return tuning.GroupByCore.On() && s.load.oversubscribed() &&
		s.load.ranks == len(s.ranks) && len(s.hosts) == 1 && !s.hosts[0].noShm &&
		!slices.ContainsFunc(s.ranks, func(r RankInfo) bool { return r.Position != s.ranks[0].Position })
}

func (s summary) machines() sched.Machines {
	m := sched.Machines{Hosts: len(s.hosts), Oversubscribed: s.load.oversubscribed()}
	for _, h := range s.hosts {
		m.MostOnHost = max(m.MostOnHost, len(h.ranks))
	}
	all := make([]int, len(s.ranks))
	for rank := range all {
		all[rank] = rank
	}
	m.CoreGroups = byCore(all, max(1, min(s.load.cores, len(all)/2))) // of at least two ranks each
	return m
}

// topology gives each host one port, and a channel for each of up to 8 ranks.
func (s summary) topology() sched.Topology {
	t := sched.Topology{Shares: slices.Repeat([]int{1}, min(s.machines().MostOnHost, 8))}
	for _, h := range s.hosts {
		host := sched.Host{Ranks: h.ranks, Shared: !h.noShm, PortMBs: []int64{int64(h.netMBs)}}
		if s.groupsByCore() {
			host.Ranks = s.shmGroups()[0]
		}
		for channel := range t.Shares {
			host.Owners = append(host.Owners, sched.Owner{Local: channel % len(h.ranks)})
		}
		t.Hosts = append(t.Hosts, host)
	}
	return t
}
