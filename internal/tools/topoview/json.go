package topoview

import (
	"encoding/json"

	"github.com/weftccl/weft/graph"
)

type jsonNode struct {
	ID      string     `json:"id"`
	Kind    graph.Kind `json:"kind"`
	BusID   string     `json:"busid"`
	Name    string     `json:"name"`
	RDMA    bool       `json:"rdma"`
	Host    int        `json:"host,omitempty"`
	Index   *int       `json:"index,omitempty"`
	Port    int        `json:"port,omitempty"`
	CPUs    []int      `json:"cpus,omitempty"`
	Standby string     `json:"standby,omitempty"`
}

// JSONLink is a link as the commands print it.
type JSONLink struct {
	From       string         `json:"from"`
	To         string         `json:"to"`
	Kind       graph.LinkKind `json:"kind"`
	GBs        float64        `json:"gbs"`
	Assumed    bool           `json:"assumed"`
	Internal   bool           `json:"internal,omitempty"`
	Bottleneck bool           `json:"bottleneck,omitempty"`
}

// NewJSONLink names the ends of one of a graph's links.
func NewJSONLink(g *graph.Graph, index int) JSONLink {
	link := g.Links[index]
	return JSONLink{
		From: g.Nodes[link.From].ID, To: g.Nodes[link.To].ID,
		Kind: link.Kind, GBs: link.GBs, Assumed: link.Assumed, Internal: link.Internal,
	}
}

type jsonNote struct {
	Node    string `json:"node,omitempty"`
	Text    string `json:"text"`
	Warning bool   `json:"warning,omitempty"`
}

// JSON lists the nodes, the links and the notes.
func JSON(g *graph.Graph) ([]byte, error) {
	v := newView(g)
	doc := struct {
		Nodes []jsonNode `json:"nodes"`
		Links []JSONLink `json:"links"`
		Notes []jsonNote `json:"notes"`
	}{Links: []JSONLink{}, Notes: []jsonNote{}}
	for _, n := range g.Nodes {
		node := jsonNode{ID: n.ID, Kind: n.Kind, BusID: n.BusID, Name: n.Name, RDMA: n.RDMA, Host: n.Host, Port: n.Port, CPUs: n.CPUs, Standby: n.Standby}
		if n.Index >= 0 || n.Kind == graph.CPU {
			node.Index = &n.Index
		}
		doc.Nodes = append(doc.Nodes, node)
	}
	for i := range g.Links {
		link := NewJSONLink(g, i)
		link.Bottleneck = v.bottleneck[i]
		doc.Links = append(doc.Links, link)
	}
	for _, note := range g.Notes {
		doc.Notes = append(doc.Notes, jsonNote(note))
	}
	data, err := json.MarshalIndent(doc, "", "  ")
	return append(data, '\n'), err
}
