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
func (g *Graph) Paths(from int) []Path { return g.PathsTo(from, count(len(g.Nodes))) }

// count lists the numbers below n.
func count(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

// PathsTo is Paths for some of the nodes, and far quicker in a large graph.
func (g *Graph) PathsTo(from int, to []int) []Path {
	best := g.search(from, to)
	paths := make([]Path, len(to))
	for i, node := range to {
		paths[i] = Path{From: from, Class: DIS}
		if s := best.to(node); s != nil {
			paths[i] = Path{From: from, Class: s.class, GBs: s.gbs, Links: slices.Grow([]int(nil), s.hops)[:s.hops]}
			for ; s.before != nil; s = s.before {
				paths[i].Links[s.hops-1] = s.link
			}
		}
	}
	return paths
}

// step is the end of a path. Paths share the steps that they start with.
type step struct {
	before         *step
	at, link, hops int
	class          Class
	gbs            float64
}

func (s *step) visits(node int) bool {
	for s != nil && s.at != node {
		s = s.before
	}
	return s != nil
}

// reached holds the best path to some nodes. A search of a large graph meets few of them,
// and a pointer for each would keep the collector busy.
type reached struct {
	index []int32 // by node, into steps
	steps []*step // the first is nil
}

func (r *reached) to(node int) *step { return r.steps[r.index[node]] }

func (r *reached) set(s *step) {
	if r.index[s.at] == 0 {
		r.index[s.at] = int32(len(r.steps))
		r.steps = append(r.steps, nil)
	}
	r.steps[r.index[s.at]] = s
}

// search returns the best path to each node on the way to the wanted ones.
func (g *Graph) search(from int, wanted []int) *reached {
	leadsOn := make([]bool, len(g.Nodes)) // going down or across to the node can be of use
	for _, node := range slices.Concat(wanted, g.sideEnds) {
		for ; !leadsOn[node] && g.Nodes[node].Up >= 0; node = g.Links[g.Nodes[node].Up].From {
			leadsOn[node] = true
		}
		leadsOn[node] = true
	}
	best := &reached{index: make([]int32, len(g.Nodes)), steps: []*step{nil}}
	best.set(&step{at: from, gbs: math.Inf(1)})
	queued := make([]bool, len(g.Nodes))
	for queue := []int{from}; len(queue) > 0; queue = queue[1:] {
		here := best.to(queue[0])
		queued[here.at] = false
		for _, l := range g.adjacent[here.at] {
			link := &g.Links[l]
			to := link.other(here.at)
			if link.Kind == LinkSys && here.class == SYS {
				continue // every pair of NUMA nodes has a link of its own
			}
			if !leadsOn[to] && (link.Kind == LinkSys || here.hops > 0 && link.isFabric() && g.Nodes[to].Kind == GPU || g.Nodes[to].Up == l) {
				continue
			}
			class, gbs := g.classVia(here, link), here.gbs
			if !link.Internal {
				gbs = min(gbs, link.GBs)
			}
			if old := best.to(to); class == DIS || old != nil &&
				(cmp.Or(cmp.Compare(class, old.class), cmp.Compare(old.gbs, gbs), here.hops+1-old.hops) >= 0 || here.visits(to)) {
				continue
			}
			best.set(&step{before: here, at: to, link: l, hops: here.hops + 1, class: class, gbs: gbs})
			if !queued[to] {
				queued[to] = true
				queue = append(queue, to)
			}
		}
	}
	return best
}

func widestFirst(a, b Path) int {
	return cmp.Or(cmp.Compare(b.GBs, a.GBs), cmp.Compare(a.Class, b.Class))
}

func (l Link) isFabric() bool { return l.Kind == LinkNVLink || l.Kind == LinkXGMI }

// classVia returns the class of a path that goes on over link, or DIS if its last
// node does not forward that way.
func (g *Graph) classVia(path *step, link *Link) Class {
	here, there := g.Nodes[path.at].Kind, g.Nodes[link.other(path.at)].Kind
	if path.hops > 0 {
		last := &g.Links[path.link]
		switch {
		case here == GPU && path.hops == 1 && g.Nodes[path.before.at].Kind == GPU && there == GPU && last.isFabric():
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
	case link.Kind == LinkC2C && path.class == PHB, link.Kind != LinkC2C && here == CPU && path.class == C2C:
		return P2C
	case link.Kind == LinkC2C:
		hop = C2C
	case here == CPU || there == CPU:
		hop = PHB
	case link.Kind == LinkNet:
		hop = LOC
	case here == PCI && there == PCI && (!link.Internal || !isOneSwitch(g.Nodes[link.From].source, g.Nodes[link.To].source)):
		hop = PXB
	}
	return max(path.class, hop)
}

// then joins two paths.
func (p Path) then(next Path) Path {
	return Path{From: p.From, Links: slices.Concat(p.Links, next.Links), Class: max(p.Class, next.Class), GBs: min(p.GBs, next.GBs)}
}
