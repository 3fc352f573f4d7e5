// Package planview plans a job for `weft plan`, and shows the plan as text,
// JSON, SVG or an NCCL graph file.
package planview

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/internal/tools/topoview"
)

// maxRanks keeps the lists of ranks within memory.
const maxRanks = 1 << 22

// Job is what to plan.
type Job struct {
	Machines     []*graph.Graph // the hosts take these in turn
	Hosts        int
	RanksPerHost int      // 0: one for each GPU, or else each NUMA node
	Cores        int      // of each host; 0: those of its machine, or else one for each rank
	Sizes        []int    // of the calls, in bytes; nil for a sweep
	Locations    []string // the hosts take these in turn
	Pinned       bool     // each rank to its GPU or NUMA node
	FromFile     bool     // a topology file describes the machines, and so places their virtual interfaces

	// The settings that narrow the choice of algorithm.
	Algo         string
	Reproducible bool

	GPU plan.GPUOptions
}

// Report is a planned job.
type Report struct {
	hosts        []graph.Host // an NVLink domain is one
	members      []graph.Host // and here each of its hosts is
	ranks        int
	job          *view.Plan  // what weft runs
	rings, trees *graph.Plan // what the links can carry
	gpuPaths     []hostPaths
	notes        []string
}

// New plans the job, and packs rings and trees onto its links.
func New(job Job) (*Report, error) {
	r := &Report{}
	if err := r.placeRanks(job); err != nil {
		return nil, err
	}
	var err error
	if r.job, err = planJob(job, r.members); err != nil {
		return nil, err
	}
	if r.rings, err = graph.PlanRings(r.hosts, graph.PlanOptions{}); err != nil {
		return nil, err
	}
	if r.trees, err = graph.PlanTrees(r.hosts, graph.PlanOptions{}); err != nil {
		return nil, err
	}
	r.findGPUPaths(job)
	r.noteDoubts()
	return r, nil
}

func (r *Report) placeRanks(job Job) error {
	switch {
	case job.Hosts < 1:
		return fmt.Errorf("--hosts %d: want at least 1", job.Hosts)
	case job.Hosts < len(job.Machines):
		return fmt.Errorf("--hosts %d is fewer than the %d machines given", job.Hosts, len(job.Machines))
	case job.Cores < 0:
		return fmt.Errorf("--cores %d: want at least 1", job.Cores)
	case job.RanksPerHost < 0:
		return fmt.Errorf("--ranks-per-host %d: want at least 1", job.RanksPerHost)
	}
	tooMany := fmt.Errorf("the job has more ranks than the limit of %d; lower --hosts or --ranks-per-host", maxRanks)
	if job.RanksPerHost > maxRanks {
		return tooMany
	}
	var kinds []graph.Host
	var members [][]graph.Host
	for _, g := range job.Machines {
		if job.Hosts > 1 && len(g.Of(graph.NIC))+len(g.Of(graph.Net)) == 0 {
			g = g.WithPorts([]graph.Port{{Name: "assumed"}})
			r.note("The machine shows no NIC, so one port of 10 Gbit/s is assumed.")
		}
		whole, parts := seat(g, job.RanksPerHost)
		if len(parts) > 1 {
			r.note(fmt.Sprintf("The file is an NVLink domain of %d hosts. For --hosts, and in the rings and trees of GPUs, it counts as one.", len(parts)))
		}
		kinds = append(kinds, whole)
		members = append(members, parts)
	}
	for i := range job.Hosts {
		host := kinds[i%len(kinds)]
		r.hosts = append(r.hosts, host)
		r.members = append(r.members, members[i%len(kinds)]...)
		r.ranks += len(host.Seats)
		if r.ranks > maxRanks {
			return tooMany
		}
	}
	return nil
}

// seat puts ranks on each host of a machine, and returns their seats in the whole and in each host.
func seat(g *graph.Graph, ranksPerHost int) (whole graph.Host, parts []graph.Host) {
	type place struct {
		kind        graph.Kind
		host, index int
	}
	hosts := g.Hosts()
	if len(hosts) == 1 {
		whole = graph.Host{Graph: g, Seats: g.Seats(ranksPerHost)}
		return whole, []graph.Host{whole}
	}
	nodes := map[place]int{}
	for i, n := range g.Nodes {
		nodes[place{n.Kind, n.Host, n.Index}] = i
	}
	whole.Graph = g
	for number, host := range hosts {
		part := graph.Host{Graph: host, Seats: host.Seats(ranksPerHost)}
		parts = append(parts, part)
		for _, node := range part.Seats {
			whole.Seats = append(whole.Seats, nodes[place{host.Nodes[node].Kind, number, host.Nodes[node].Index}])
		}
		if len(whole.Seats) > maxRanks {
			break
		}
	}
	return whole, parts
}

func (r *Report) note(text string) {
	if !slices.Contains(r.notes, text) {
		r.notes = append(r.notes, text)
	}
}

// noteDoubts says what the figures rest on that the user may want to check.
func (r *Report) noteDoubts() {
	for _, ring := range r.rings.Channels {
		for host, leg := range ring.Legs[:r.shownHosts()] {
			g := r.hosts[host].Graph
			for _, path := range leg.Paths {
				if slices.ContainsFunc(path.Links, func(link int) bool { return g.Links[link].Assumed }) {
					r.note("Some bandwidths are assumed; `weft topo` marks them.")
				}
			}
			switch {
			case leg.In < 0:
			case g.Nodes[leg.In].Kind == graph.NIC:
				r.note("The machine lists no ports, so each NIC is assumed to fill its PCI link.")
			case !g.Nodes[leg.In].RDMA && g.Nodes[g.Links[g.Nodes[leg.In].Up].From].Kind == graph.CPU:
				r.note("Interfaces with no PCI device count at the speed that they claim.")
			}
		}
		if ring.RailChanges > 0 {
			r.note("Some rings change rails between hosts, because the hosts differ or their number is odd.")
		}
	}
}

// shownHosts is how many hosts it takes to see each kind of leg: one of each
// machine, and a second host where rings change places.
func (r *Report) shownHosts() int {
	shown := 1
	for shown < len(r.hosts) && r.hosts[shown].Graph != r.hosts[0].Graph {
		shown++
	}
	if shown == 1 && slices.ContainsFunc(r.rings.Channels, func(c graph.Channel) bool { return c.Legs[0].In != c.Legs[0].Out }) {
		return 2
	}
	return shown
}

// seats says what the ranks are at.
func (r *Report) seats() string {
	if host := r.hosts[0]; host.Graph.Nodes[host.Seats[0]].Kind == graph.GPU {
		return "GPUs"
	}
	return "NUMA nodes"
}

func (r *Report) title() string {
	return fmt.Sprintf("%s at %s on %s", human.Count(r.ranks, "rank"), r.seats(), human.Count(len(r.members), "host"))
}

// capacityTitle sets the packed rings and trees apart from what a job runs.
func (r *Report) capacityTitle() string {
	return "What the links could carry straight between the " + r.seats() + ", as rings or as trees"
}

// total sums up a plan, as in "4 rings, 96 GB/s of at most 96".
func total(p *graph.Plan, noun string) string {
	return fmt.Sprintf("%s, %s GB/s of at most %s", human.Count(len(p.Channels), noun), human.GBs(p.GBs()), human.GBs(p.BoundGBs))
}

// bound names the links that set a plan's bound.
func (r *Report) bound(p *graph.Plan) string {
	if len(p.BoundLinks) == 0 {
		return "no link: the ranks share one node, and the speed of memory is assumed"
	}
	const most = 3
	g := r.hosts[p.BoundHost].Graph
	var names []string
	for _, index := range p.BoundLinks[:min(most, len(p.BoundLinks))] {
		link := g.Links[index]
		names = append(names, fmt.Sprintf("%s to %s (%s, %s GB/s)", topoview.Label(g.Nodes[link.From]),
			topoview.Label(g.Nodes[link.To]), topoview.KindName(link.Kind), human.GBs(link.GBs)))
	}
	text := strings.Join(names, ", ")
	if more := len(p.BoundLinks) - most; more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	if p.BoundHost > 0 {
		text += fmt.Sprint(" on host ", p.BoundHost)
	}
	return text
}

// worstClass is that of the worst path in some legs.
func worstClass(legs []*graph.Leg) graph.Class {
	worst := graph.LOC
	for _, leg := range legs {
		for _, path := range leg.Paths {
			worst = max(worst, path.Class)
		}
	}
	return worst
}

// jobRanks numbers the ranks of a host's leg as the job does.
func (r *Report) jobRanks(host int, leg *graph.Leg) []int {
	first := 0
	for _, before := range r.hosts[:host] {
		first += len(before.Seats)
	}
	ranks := make([]int, len(leg.Order))
	for i, local := range leg.Order {
		ranks[i] = first + local
	}
	return ranks
}
