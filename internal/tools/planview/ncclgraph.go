package planview

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/weftccl/weft/graph"
)

// NCCL gives each channel a few of a GPU's processors, and needs many to fill a
// fast link. Wide channels are cut until they near this size or this number.
const (
	ncclChannelGBs = 20
	ncclChannels   = 16
)

// ncclHosts fit in the top byte of a device's number, which is signed.
const ncclHosts = 128

// NCCL's numbers for the shape of a graph.
const (
	patternTree = 3
	patternRing = 4
)

// NCCLGraph plans a job as a file for NCCL_GRAPH_FILE. NCCL shares data evenly
// between channels and wants as many trees as rings, so its channels are equal.
func NCCLGraph(job Job) ([]byte, error) {
	r := &Report{}
	if err := r.placeRanks(job); err != nil {
		return nil, err
	}
	host := r.hosts[0]
	gpus := len(host.Graph.Of(graph.GPU))
	switch {
	case len(job.Machines) > 1:
		return nil, errors.New("an NCCL graph file describes one machine; make one for each")
	case gpus == 0:
		return nil, errors.New("an NCCL graph file orders GPUs, and this machine shows none; give --xml a dump from NCCL_TOPO_DUMP_FILE")
	case len(r.members)/len(r.hosts) > ncclHosts:
		return nil, fmt.Errorf("NCCL can number at most %d hosts of an NVLink domain; plan from a dump of a smaller job", ncclHosts)
	case len(host.Seats) > gpus:
		return nil, fmt.Errorf("NCCL runs one rank on each GPU, and this machine has %d; lower --ranks-per-host", gpus)
	}
	rings, err := graph.PlanRings(r.hosts, graph.PlanOptions{Equal: true})
	if err != nil {
		return nil, err
	}
	copies := max(1, min(int(rings.Channels[0].GBs/ncclChannelGBs), ncclChannels/len(rings.Channels)))
	treeHosts := r.hosts
	if len(treeHosts) == 2 { // NCCL's figure is for trees that branch, and it allows for two hosts itself
		treeHosts = slices.Repeat(treeHosts, 2)
	}
	trees, err := graph.PlanTrees(treeHosts, graph.PlanOptions{Channels: copies * len(rings.Channels)})
	if err != nil {
		return nil, err
	}
	out := bytes.NewBufferString("<graphs version=\"1\">\n")
	writeGraph(out, host, 0, patternRing, slices.Repeat(rings.Channels, copies), rings.Channels[0].GBs/float64(copies))
	// NCCL counts a tree's bandwidth up and down together.
	writeGraph(out, host, 1, patternTree, trees.Channels, 2*trees.Channels[0].GBs)
	out.WriteString("</graphs>\n")
	return out.Bytes(), nil
}

func writeGraph(out *bytes.Buffer, host graph.Host, id, pattern int, channels []graph.Channel, gbs float64) {
	g := host.Graph
	inside, outside := graph.LOC, graph.PIX
	crossNIC := 0
	same := 1
	for _, c := range channels {
		leg := c.Legs[0]
		for _, path := range leg.Paths {
			if last := g.Nodes[g.Links[path.Links[len(path.Links)-1]].To].Kind; g.Nodes[path.From].Kind != graph.GPU ||
				last == graph.Net || last == graph.NIC {
				outside = max(outside, path.Class)
			} else {
				inside = max(inside, path.Class)
			}
		}
		if leg.In != leg.Out {
			crossNIC = 2 // odd hosts swap each pair of channels
		}
		if !slices.Equal(leg.Order, channels[0].Legs[0].Order) {
			same = 0
		}
	}
	fmt.Fprintf(out, `  <graph id="%d" pattern="%d" crossnic="%d" nchannels="%d" speedintra="%.6g" speedinter="%.6g" `+
		`latencyinter="0" typeintra="%s" typeinter="%s" samechannels="%d">`+"\n",
		id, pattern, crossNIC, len(channels), gbs, gbs, ncclClass(inside), ncclClass(outside), same)
	for _, c := range channels {
		leg := c.Legs[0]
		out.WriteString("    <channel>\n")
		writePort(out, g, leg.In)
		for _, rank := range leg.Order {
			writeDevice(out, "gpu", g.Nodes[host.Seats[rank]])
		}
		writePort(out, g, leg.Out)
		out.WriteString("    </channel>\n")
	}
	out.WriteString("  </graph>\n")
}

// ncclClass keeps to the classes that every release reads in a graph file.
func ncclClass(c graph.Class) graph.Class {
	switch c {
	case graph.C2C:
		return graph.PIX
	case graph.P2C:
		return graph.PXN
	default:
		return c
	}
}

func writePort(out *bytes.Buffer, g *graph.Graph, port int) {
	if port >= 0 {
		writeDevice(out, "net", g.Nodes[port])
	}
}

// writeDevice spells the number so that releases which read it as hex agree
// with those that read it as C does. In an NVLink domain, its top byte is the host.
func writeDevice(out *bytes.Buffer, name string, node graph.Node) {
	dev := int64(node.Host)<<56 + int64(node.Index)
	if dev < 10 {
		fmt.Fprintf(out, "      <%s dev=\"%d\"/>\n", name, dev)
	} else {
		fmt.Fprintf(out, "      <%s dev=\"%#x\"/>\n", name, dev)
	}
}
