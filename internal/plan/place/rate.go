package place

import (
	"slices"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

// Rate is transport.Env.Place. It fills in PathGBs and Near, and takes GBs from
// the topology file where that gives a speed.
func (p *Placement) Rate(devices []transport.Device) {
	g, ports := p.locate(devices)
	for i, reach := range plan.Reach(g, ports, p.nodesIn(g)) {
		d := &devices[i]
		d.PathGBs = min(d.GBs, reach.GBs)
		d.Near = reach.Near || !p.pinned
		p.log.Debug("device rated", "device", d.Name, "gbs", d.GBs, "path_gbs", d.PathGBs, "near", d.Near)
	}
}

// locate returns this host's graph with the devices as its ports, and those ports.
// It corrects the devices' speeds from the topology file.
func (p *Placement) locate(devices []transport.Device) (*graph.Graph, []plan.Port) {
	named := make([]graph.Port, len(devices))
	for i, d := range devices {
		named[i] = graph.Port{Name: d.Name, Port: d.Port, PCIPath: d.PCIPath}
	}
	// These ports have no speeds, so a speed in the graph is the file's.
	g := p.merged(p.detected.WithPorts(named))

	ports := make([]plan.Port, len(devices))
	for i := range devices {
		d := &devices[i]
		port := plan.Port{Name: d.Name, Number: d.Port, MBs: plan.MBs(d.GBs)}
		if node := plan.PortNode(g, port); node >= 0 && p.placed(g, node) {
			if link := g.Links[g.Nodes[node].Up]; !link.Assumed {
				d.GBs, d.Assumed = link.GBs, false
			}
			port.Placed = true
			port.MBs = plan.MBs(plan.PathGBs(g, node, d.GBs))
		}
		port.Assumed = d.Assumed
		ports[i] = port
	}
	return g, ports
}

// placed reports whether a PCI function or the file says where a port is.
func (p *Placement) placed(g *graph.Graph, node int) bool {
	port := g.Nodes[node]
	return g.Nodes[g.Links[port.Up].From].Kind != graph.CPU ||
		p.file != nil && slices.ContainsFunc(p.file.Nodes, func(n graph.Node) bool { return n.Kind == graph.Net && n.Name == port.Name })
}

// nodesIn finds the nodes that this rank runs at.
func (p *Placement) nodesIn(g *graph.Graph) (nodes []int) {
	for node := range g.Nodes {
		if slices.Contains(p.nodeIDs, g.Nodes[node].ID) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}
