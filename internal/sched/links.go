package sched

import (
	"cmp"
	"slices"
)

// defaultMBs stands in for an unknown network: 10 Gb/s.
const defaultMBs = 1250

// Load is what a tile asks of the busiest link of one kind.
type Load struct {
	Link
	Bytes int64 // in its busier direction
	Hops  int64 // of the critical path that cross a link above the hosts
}

// The kinds of link, as they are listed in Work.Links.
const (
	hostLink = iota
	slowLink
	firstLevelLink // and then the others of Topology.Levels
)

// findLinks finds the slow hosts, and the rate of the worst link of each kind.
func (l *Layout) findLinks() {
	t := &l.Topology
	rates := make([]int64, len(t.Hosts))
	for i := range rates {
		rates[i] = cmp.Or(t.Hosts[i].MBs(), defaultMBs)
	}
	// A host that forwards nothing has between 1/2 and 3/4 of the others' bytes to move.
	usual := slices.Sorted(slices.Values(rates))[len(rates)/2]
	l.links = []Link{{MBs: usual}, {MBs: usual}}
	for _, mbs := range rates {
		slow := 4*mbs <= 3*usual
		l.slow = append(l.slow, slow)
		kind := &l.links[hostLink]
		if slow {
			kind = &l.links[slowLink]
		}
		kind.MBs = min(kind.MBs, mbs)
	}
	for _, level := range t.Levels {
		// Nobody labels racks whose uplinks are as good as their insides.
		l.links = append(l.links, Link{cmp.Or(level.MBs, usual), level.HopNs})
	}
}

// Slow reports whether a host's link is clearly slower than most.
func (l *Layout) Slow(host int) bool { return l.slow[host] }

// SomeSlow reports whether any host is slow.
func (l *Layout) SomeSlow() bool { return l.links[slowLink].MBs < l.links[hostLink].MBs }

func (l *Layout) noLoads() []Load {
	loads := make([]Load, len(l.links))
	for i, link := range l.links {
		loads[i].Link = link
	}
	return loads
}

// linkOf returns the kind of the link out of the node of a level that holds group.
func (l *Layout) linkOf(level, group int) int {
	switch {
	case level <= len(l.Topology.Levels):
		return firstLevelLink + level - 1
	case l.slow[l.hostOfGroup(group)]:
		return slowLink
	default:
		return hostLink
	}
}

// blindLoads estimates those of an algorithm that knows no slow host and no level,
// and that sends the given bytes from each host.
func (l *Layout) blindLoads(bytes, hops int64) []Load {
	loads := l.noLoads()
	loads[hostLink].Bytes = bytes
	if l.SomeSlow() {
		loads[slowLink].Bytes = bytes
	}
	hosts := int64(l.Hosts)
	for level := range l.Topology.Levels {
		nodes := int64(l.nested.width(level + 1))
		load := &loads[firstLevelLink+level]
		// Of the log h steps of a hypercube, all the hosts of a node leave it in log nodes.
		load.Hops = ceilDiv(hops*log2Ceil(nodes), log2Ceil(hosts))
		load.Bytes = max(bytes, bytes*log2Ceil(nodes)/log2Ceil(hosts)*ceilDiv(hosts, nodes))
	}
	return loads
}

// OnePort reports whether every channel uses the same ports.
func (l *Layout) OnePort() bool { return l.portChannels == 1 }

// Flat reports whether the ranks are all alike to the network: each has a host and
// one channel, on one switch.
func (l *Layout) Flat() bool {
	return l.n == l.Hosts && len(l.Topology.Levels) == 0 && len(l.Topology.Shares) == 1 && !l.SomeSlow()
}
