// Package graph describes a machine as nodes and links with bandwidths, and
// finds the paths, rings and trees that those links can carry.
//
// A [Graph] comes from sysfs ([Detect]), from an NCCL or RCCL topology file
// ([ReadFile]), or from both ([Graph.Merge]). [PlanRings] and [PlanTrees] pack
// channels onto its links. Bandwidth is in GB/s each way throughout.
//
// A weft job takes from here the order of each host's ranks, and the ports of its
// channels, and the paths that GPU buffers try. It does not run a [Plan]'s rings and
// trees of GPUs. `weft plan` shows those too, and NCCL can load them.
package graph

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
)

// Graph is one host, or the several hosts of an NVLink domain, which only NVLinks
// join. A host is connected and has at least one CPU node. Treat a Graph as
// read-only; it is then safe for concurrent use.
type Graph struct {
	Nodes []Node // each after the node that it hangs from
	Links []Link
	Notes []Note // every fallback taken, and what looked wrong

	source   *element // what it was built from
	adjacent [][]int  // the links at each node
	sideEnds []int    // the switches that have a side link
}

// Kind says what a node is.
type Kind string

// The kinds of node.
const (
	CPU      Kind = "cpu" // a NUMA node
	PCI      Kind = "pci" // a switch, or a device of unknown class
	GPU      Kind = "gpu"
	NVSwitch Kind = "nvswitch" // all of a machine's NVSwitches as one
	NIC      Kind = "nic"
	Net      Kind = "net" // one interface or RDMA port
)

// Node is a device or a NUMA node.
type Node struct {
	ID    string // unique in the graph
	Kind  Kind
	BusID string // its PCI address, if it has one
	Name  string // an interface or RDMA device, or what else is known of it
	Host  int    // 0, except in an NVLink domain; see [Graph.Hosts]
	Index int    // on its host: the number of a NUMA node, or NCCL's for a GPU, NIC or port
	Up    int    // the link towards its CPU, or -1

	CPUs []int // of a NUMA node, where known

	RDMA    bool
	Port    int    // of an RDMA device, from 1
	Down    bool   // the port has no link, or the file rules it out
	Standby string // why plans leave this port out; empty if they use it

	source *element
}

// LinkKind says what a link is.
type LinkKind string

// The kinds of link.
const (
	LinkPCI    LinkKind = "pci"
	LinkNet    LinkKind = "net" // from a NIC to its port, at the port's speed
	LinkNVLink LinkKind = "nvlink"
	LinkXGMI   LinkKind = "xgmi"
	LinkC2C    LinkKind = "c2c"
	LinkSys    LinkKind = "sys" // between NUMA nodes
)

// Link joins two nodes and carries GBs in each direction at once.
type Link struct {
	From, To int // nodes; on PCI and net links, From is nearer the CPU
	Kind     LinkKind
	GBs      float64
	Assumed  bool // GBs rests on a default

	// Internal marks a link inside one switch that shows as two. It limits no path.
	Internal bool

	// Wire is the first link that shares this one's bandwidth, such as another
	// function of one card. For most links it is their own index.
	Wire int
}

// Note is a remark about one node, or about the machine if Node is empty.
type Note struct {
	Node    string // an ID
	Text    string
	Warning bool // it may cost speed, and the user can mend it
}

// Log writes the notes: warnings at the Warn level, the rest at Info.
func (g *Graph) Log(log *slog.Logger) {
	for _, note := range g.Notes {
		level := slog.LevelInfo
		if note.Warning {
			level = slog.LevelWarn
		}
		log.Log(context.Background(), level, "topology: "+note.Text, "node", cmp.Or(note.Node, "machine"))
	}
}

// Of returns the nodes of one kind. GPUs come in the order of their ranks, and
// the others in the order of Nodes.
func (g *Graph) Of(kind Kind) []int {
	var found []int
	for i := range g.Nodes {
		if g.Nodes[i].Kind == kind {
			found = append(found, i)
		}
	}
	if kind != GPU {
		return found
	}
	slices.SortStableFunc(found, func(a, b int) int {
		return cmp.Or(cmp.Compare(g.Nodes[a].Host, g.Nodes[b].Host), cmp.Compare(g.Nodes[a].Index, g.Nodes[b].Index))
	})
	rank := func(gpu int) int { return g.Nodes[gpu].source.child("gpu").number("rank", -1) }
	if !slices.ContainsFunc(found, func(gpu int) bool { return rank(gpu) < 0 }) {
		slices.SortStableFunc(found, func(a, b int) int { return cmp.Compare(rank(a), rank(b)) })
	}
	return found
}

// Home returns the NUMA node that a node hangs from.
func (g *Graph) Home(node int) int {
	for g.Nodes[node].Up >= 0 {
		node = g.Links[g.Nodes[node].Up].From
	}
	if g.Nodes[node].Kind != CPU {
		return 0
	}
	return node
}

func (l Link) other(node int) int { return l.From + l.To - node }
