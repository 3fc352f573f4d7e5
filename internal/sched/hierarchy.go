package sched

import "slices"

// hierarchy nests the shm groups: the job holds sites, a site racks, a rack hosts, and
// a host one group or, if it has no region, one for each rank. Level 0 is the job.
type hierarchy struct {
	nodes [][]*node // by level and then by group: the node that holds the group

	// By level, the most active and the most slow children of any node.
	mostActive, mostSlow []int
}

// node is a run of shm groups.
type node struct {
	lo, hi int
	ranks  int

	// A slow child is one host that forwards nothing, so that its link carries
	// only its own data. The active children do the rest.
	active, slow []*node

	index  int // among its parent's active or slow children
	isSlow bool

	// groups counts those below it that are not slow. groupsBefore and ranksBefore
	// are sums over the active children that come before it.
	groups, groupsBefore, ranksBefore int
	slowRanks                         int // of its slow children
}

// mostSlowHosts bounds the slow children of a node, since each takes a round.
const mostSlowHosts = 8

// newHierarchy nests l's groups, and spares those for which slow is true.
func (l *Layout) newHierarchy(slow func(group int) bool) *hierarchy {
	levels := len(l.Topology.Levels) + 2
	h := &hierarchy{nodes: make([][]*node, levels+1), mostActive: make([]int, levels), mostSlow: make([]int, levels)}
	for level := range h.nodes {
		h.nodes[level] = make([]*node, l.groups())
	}
	name := func(level, group int) int { // of the child that holds a group
		switch host := l.hostOfGroup(group); level {
		case levels - 1:
			return group
		case levels - 2:
			return host
		default:
			return l.Topology.Hosts[host].Location[level]
		}
	}
	var nest func(level, lo, hi int) *node
	nest = func(level, lo, hi int) *node {
		n := &node{lo: lo, hi: hi, ranks: l.starts[hi] - l.starts[lo]}
		for group := lo; group < hi; group++ {
			h.nodes[level][group] = n
		}
		if level == levels {
			n.groups = 1
			return n
		}
		var children []*node
		for first, end := lo, lo+1; first < hi; end++ {
			if end == hi || name(level, end) != name(level, first) {
				children = append(children, nest(level+1, first, end))
				first = end
			}
		}
		n.adopt(children, slow)
		h.mostActive[level] = max(h.mostActive[level], len(n.active))
		h.mostSlow[level] = max(h.mostSlow[level], len(n.slow))
		return n
	}
	nest(0, 0, l.groups())
	return h
}

func (n *node) adopt(children []*node, slowGroup func(int) bool) {
	slow := func(c *node) bool { return c.hi-c.lo == 1 && slowGroup(c.lo) }
	fast := len(slices.DeleteFunc(slices.Clone(children), slow))
	spares := fast > 0 && len(children)-fast <= mostSlowHosts
	ranks := 0
	for _, c := range children {
		if spares && slow(c) {
			c.index, c.isSlow = len(n.slow), true
			n.slow = append(n.slow, c)
			n.slowRanks += c.ranks
			continue
		}
		c.index = len(n.active)
		c.groupsBefore, c.ranksBefore = n.groups, ranks
		n.active = append(n.active, c)
		n.groups += c.groups
		ranks += c.ranks
	}
}

// levels counts those whose nodes have children.
func (h *hierarchy) levels() int { return len(h.mostActive) }

func (h *hierarchy) top() *node { return h.nodes[0][0] }

func (h *hierarchy) hasSlow() bool { return slices.Max(h.mostSlow) > 0 }

// even reports whether the nodes of each level have the same number of ranks.
func (h *hierarchy) even() bool {
	return !slices.ContainsFunc(h.nodes, func(level []*node) bool {
		return slices.ContainsFunc(level, func(n *node) bool { return n.ranks != level[0].ranks })
	})
}

// width counts the nodes of a level.
func (h *hierarchy) width(level int) (nodes int) {
	for group := 0; group < h.top().hi; group = h.nodes[level][group].hi {
		nodes++
	}
	return nodes
}

// between counts the groups and ranks of the active children from a up to b, round the node.
func (n *node) between(a, b *node) (groups, ranks int) {
	groups, ranks = b.groupsBefore-a.groupsBefore, b.ranksBefore-a.ranksBefore
	if b.index < a.index {
		groups += n.groups
		ranks += n.ranks - n.slowRanks
	}
	return groups, ranks
}
