package graph

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Host is one machine of a job. Ranks are numbered host by host.
type Host struct {
	Graph *Graph
	Seats []int // the GPU or NUMA node of each of its ranks; see [Graph.Seats]
}

// Seats spreads ranks over the GPUs, or over the NUMA nodes of a machine that
// has none. Zero ranks means one for each.
func (g *Graph) Seats(ranks int) []int {
	nodes := g.Of(GPU)
	if len(nodes) == 0 {
		nodes = g.Of(CPU)
	}
	if ranks <= 0 {
		return nodes
	}
	placement := make([]int, ranks)
	for i := range placement {
		placement[i] = nodes[i*min(ranks, len(nodes))/ranks]
	}
	return placement
}

// PlanOptions narrow the search. The zero value asks for the highest total.
type PlanOptions struct {
	// Equal gives all channels one bandwidth, as NCCL needs. The hosts must be alike.
	Equal bool

	// Channels asks for exactly that many, up to 32, and implies Equal.
	Channels int
}

// Plan is a set of channels that fit on the links together. It depends only on
// its inputs, and is the same on every architecture.
type Plan struct {
	Channels []Channel

	// BoundGBs is a total that no plan over the same paths can exceed.
	// It is set by BoundLinks of host BoundHost, one of which every channel must
	// cross. They are empty when the ranks share one node and use no link.
	BoundGBs   float64
	BoundHost  int
	BoundLinks []int
}

// GBs is the bandwidth of all channels together.
func (p *Plan) GBs() float64 {
	var total int64
	for _, c := range p.Channels {
		total += toUnits(c.GBs)
	}
	return toGBs(total)
}

// Channel is one ring or tree through all the ranks.
type Channel struct {
	GBs  float64
	Legs []*Leg // one for each host; hosts that are alike share them

	// RailChanges counts the hops between hosts that join ports of different rails.
	RailChanges int
}

// Ranks lists every rank of the job, leg after leg.
func (c Channel) Ranks() []int {
	var ranks []int
	for _, leg := range c.Legs {
		first := len(ranks)
		for _, local := range leg.Order {
			ranks = append(ranks, first+local)
		}
	}
	return ranks
}

// Leg is a channel's way through one host.
type Leg struct {
	Order []int // the host's ranks, counted from 0

	// In and Out are the ports by which it enters and leaves, or -1 in a job of
	// one host. On a machine that lists no ports they are NICs.
	In, Out int

	// Paths are all that it sends over on this host, ports included.
	Paths []Path
}

// maxChannels is as many as NCCL's search gives.
const maxChannels = 32

// PlanRings packs rings. A ring passes through the hosts in order, so it enters
// each once. It keeps to one rail where that costs no bandwidth. Otherwise it
// is paired with its reverse, and the two change places from host to host.
func PlanRings(hosts []Host, o PlanOptions) (*Plan, error) { return plan(hosts, o, (*hostClass).rings) }

// PlanTrees packs trees. A tree is a chain inside each host, whose first rank
// is the host's member of a double binary tree. Its GBs is the rate of an
// allreduce, which goes up the tree and down again.
func PlanTrees(hosts []Host, o PlanOptions) (*Plan, error) { return plan(hosts, o, (*hostClass).trees) }

func plan(hosts []Host, o PlanOptions, search func(*hostClass, PlanOptions)) (*Plan, error) {
	if o.Channels < 0 || o.Channels > maxChannels {
		return nil, fmt.Errorf("cannot plan %d channels: the limit is %d", o.Channels, maxChannels)
	}
	classes, distinct, err := classify(hosts)
	if err != nil {
		return nil, err
	}
	if (o.Equal || o.Channels > 0) && len(distinct) > 1 {
		return nil, errors.New("equal channels need hosts that are all alike")
	}
	nameRails(distinct)
	for _, h := range distinct {
		if len(h.nodes) == 1 && len(h.ports) == 0 {
			h.planInMemory(o)
		} else {
			search(h, o)
		}
		h.legs = slices.DeleteFunc(h.legs, func(leg ratedLeg) bool {
			return slices.ContainsFunc(leg.Paths, func(p Path) bool { return p.Class == DIS })
		})
		if len(h.legs) == 0 || len(h.legs) < o.Channels {
			return nil, errors.New("the file holds several hosts, and no channel was found over the NVLinks between them; " +
				"`weft topo --xml FILE` names the GPUs that have none, and with --format xml it writes one host to plan for")
		}
	}
	narrowest := slices.MinFunc(distinct, func(a, b *hostClass) int { return cmp.Compare(a.bound, b.bound) })
	return &Plan{
		Channels: joinHosts(classes),
		BoundGBs: toGBs(narrowest.bound), BoundHost: slices.Index(classes, narrowest), BoundLinks: narrowest.boundLinks,
	}, nil
}

// classify gives each host its class. A class is searched once, however many hosts it has.
func classify(hosts []Host) (classes, distinct []*hostClass, err error) {
	if len(hosts) == 0 {
		return nil, nil, errors.New("a plan needs at least one host")
	}
	for i, host := range hosts {
		known := slices.IndexFunc(distinct, func(h *hostClass) bool { return h.g == host.Graph && slices.Equal(h.placement, host.Seats) })
		if known < 0 {
			h, err := newHostClass(host, len(hosts))
			if err != nil {
				return nil, nil, fmt.Errorf("host %d: %w", i, err)
			}
			known = len(distinct)
			distinct = append(distinct, h)
		}
		classes = append(classes, distinct[known])
	}
	return classes, distinct, nil
}

// The search counts in whole kB/s, in which every link's bandwidth is exact.
const unitsPerGBs = 1e6

func toUnits(gbs float64) int64 { return int64(float64(gbs*unitsPerGBs) + 0.5) }
func toGBs(units int64) float64 { return float64(units) / unitsPerGBs }
