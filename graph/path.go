package graph

import (
	"cmp"
	"math"
	"slices"
)

// Class is NCCL's rank of a path by its worst hop. Lower is better.
type Class int

// The classes of path.
const (
	LOC Class = iota // the same device
	NVL              // NVLink or xGMI
	NVB              // the same, through one other GPU
	C2C              // from a GPU to its CPU
	PIX              // through one PCI switch
	PXB              // through several
	P2C              // C2C, then PCI
	PXN              // NVLink to the GPU beside a NIC; only plans take this path
	PHB              // through a CPU
	SYS              // between NUMA nodes
	DIS              // no path
)

func (c Class) String() string {
	names := [...]string{"LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS", "DIS"}
	return names[min(max(c, LOC), DIS)]
}

// Path is a way from one node to another.
type Path struct {
	From  int
	Links []int // in the order that they are crossed
	Class Class
	GBs   float64 // of its narrowest link; infinite if it has none
}

// Paths returns the best path from one node to each node: the best class, then
// the widest, then the shortest.
func (g *Graph) Paths(from int) []Path {
	paths := make([]Path, len(g.Nodes))
	for i := range paths {
		paths[i] = Path{From: from, Class: DIS}
	}
	paths[from] = Path{From: from, GBs: math.Inf(1)}
	queued := make([]bool, len(g.Nodes))
	for queue := []int{from}; len(queue) > 0; queue = queue[1:] {
		at := queue[0]
		queued[at] = false
		for _, l := range g.adjacent[at] {
			link := &g.Links[l]
			if link.Kind == LinkSys && paths[at].Class == SYS {
				continue // every pair of NUMA nodes has a link of its own
			}
			to := link.other(at)
			next := paths[at]
			next.Class = g.classVia(next, at, link)
			if !link.Internal {
				next.GBs = min(next.GBs, link.GBs)
			}
			best := paths[to]
			order := cmp.Or(cmp.Compare(next.Class, best.Class), cmp.Compare(best.GBs, next.GBs), len(next.Links)+1-len(best.Links))
			touchesTo := func(l int) bool { return g.Links[l].From == to || g.Links[l].To == to }
			if next.Class == DIS || order >= 0 || slices.ContainsFunc(next.Links, touchesTo) {
				continue
			}
			next.Links = append(slices.Clip(next.Links), l)
			paths[to] = next
			if !queued[to] {
				queued[to] = true
				queue = append(queue, to)
			}
		}
	}
	return paths
}

func (l Link) isFabric() bool { return l.Kind == LinkNVLink || l.Kind == LinkXGMI }

// classVia returns the class of a path that ends at a node and goes on over
// link, or DIS if the node does not forward that way.
func (g *Graph) classVia(path Path, at int, link *Link) Class {
	here, there := g.Nodes[at].Kind, g.Nodes[link.other(at)].Kind
	if hops := len(path.Links); hops > 0 {
		last := g.Links[path.Links[hops-1]]
		switch {
		case here == GPU && hops == 1 && g.Nodes[path.From].Kind == GPU && there == GPU && last.isFabric():
			return NVB
		case here == GPU, here == NVSwitch && (!last.isFabric() || !link.isFabric()):
			return DIS
		}
	}
	hop := PIX
	switch {
	case link.isFabric():
		hop = NVL
	case link.Kind == LinkSys:
		hop = SYS
	case link.Kind == LinkC2C && path.Class == PHB, link.Kind != LinkC2C && here == CPU && path.Class == C2C:
		return P2C
	case link.Kind == LinkC2C:
		hop = C2C
	case here == CPU || there == CPU:
		hop = PHB
	case link.Kind == LinkNet:
		hop = LOC
	case here == PCI && there == PCI && !isOneSwitch(g.Nodes[link.From].source, g.Nodes[link.To].source):
		hop = PXB
	}
	return max(path.Class, hop)
}

// then joins two paths.
func (p Path) then(next Path) Path {
	return Path{From: p.From, Links: slices.Concat(p.Links, next.Links), Class: max(p.Class, next.Class), GBs: min(p.GBs, next.GBs)}
}
