package place

import (
	"slices"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/transport"
)

// outclass is how many times faster than all the nearest ports together a far
// one must be to carry traffic too.
const outclass = 4

// Rate is transport.Env.Place. It fills in PathGBs and Near, and takes GBs from
// the topology file where that gives a speed.
func (p *Placement) Rate(devices []transport.Device) {
	ports := make([]graph.Port, len(devices))
	for i, d := range devices {
		ports[i] = graph.Port{Name: d.Name, Port: d.Port, PCIPath: d.PCIPath}
	}
	// These ports have no speeds, so a speed in the graph is the file's.
	g := p.merged(p.detected.WithPorts(ports))

	nodes := make([]int, len(devices)) // -1: nothing says where it is
	for i := range devices {
		d := &devices[i]
		nodes[i] = p.locate(g, d)
		if nodes[i] >= 0 {
			if link := g.Links[g.Nodes[nodes[i]].Up]; !link.Assumed {
				d.GBs, d.Assumed = link.GBs, false
			}
			d.PathGBs = 0
			d.Near = !p.pinned
		} else {
			d.PathGBs = d.GBs
			d.Near = true
		}
	}
	for from := range g.Nodes {
		if slices.Contains(p.nodeIDs, g.Nodes[from].ID) {
			rateFrom(g, from, nodes, devices)
		}
	}
	for _, d := range devices {
		p.log.Debug("device rated", "device", d.Name, "gbs", d.GBs, "path_gbs", d.PathGBs, "near", d.Near)
	}
}

// locate returns a device's node, or -1 if neither a PCI function nor the file places it.
func (p *Placement) locate(g *graph.Graph, d *transport.Device) int {
	node := slices.IndexFunc(g.Nodes, func(n graph.Node) bool {
		return n.Kind == graph.Net && n.Name == d.Name && n.Port == d.Port
	})
	if node < 0 || g.Nodes[g.Links[g.Nodes[node].Up].From].Kind != graph.CPU {
		return node
	}
	if p.file != nil && slices.ContainsFunc(p.file.Nodes, func(n graph.Node) bool { return n.Kind == graph.Net && n.Name == d.Name }) {
		return node
	}
	return -1
}

// approach is the way to a port, leaving out the port's own speed.
type approach struct {
	gbs   float64
	class graph.Class
}

func approachTo(g *graph.Graph, paths []graph.Path, port int) approach {
	return approach{paths[g.Links[g.Nodes[port].Up].From].GBs, paths[port].Class}
}

// PathGBs is what a port of the given speed can carry to its own NUMA node's
// memory. It is what Rate finds for a rank that is not pinned.
func PathGBs(g *graph.Graph, port int, portGBs float64) float64 {
	return min(portGBs, approachTo(g, g.Paths(g.Home(port)), port).gbs)
}

func rateFrom(g *graph.Graph, from int, nodes []int, devices []transport.Device) {
	paths := g.Paths(from)
	ways := make([]approach, len(nodes))
	best := approach{class: graph.DIS}
	for i, node := range nodes {
		if node < 0 {
			continue
		}
		way := approachTo(g, paths, node)
		devices[i].PathGBs = max(devices[i].PathGBs, min(devices[i].GBs, way.gbs))
		ways[i] = way
		if way.gbs > best.gbs || way.gbs == best.gbs && way.class < best.class {
			best = way
		}
	}
	nearGBs := 0.0
	for i, node := range nodes {
		if node >= 0 && ways[i] == best {
			devices[i].Near = true
			nearGBs += devices[i].PathGBs
		}
	}
	for i := range devices {
		devices[i].Near = devices[i].Near || devices[i].PathGBs > outclass*nearGBs
	}
}
