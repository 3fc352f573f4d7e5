package graph

import (
	"cmp"
	"slices"
	"strings"
)

// maxFabricLinks bounds the count of an nvlink, xgmi or c2c element.
const maxFabricLinks = 1024

// fabricLink is what one GPU says of all its links of one kind to one node.
type fabricLink struct {
	to      int
	kind    LinkKind
	mbs     int
	assumed bool
}

// linkGPUs enters NVLink, xGMI and C2C. Both GPUs describe a link between them;
// it is entered once, at the lower figure.
func (b *builder) linkGPUs() {
	type key struct {
		low, high int
		kind      LinkKind
	}
	entered := map[key]int{}
	hasSwitchChips := b.nvswitch >= 0
	for _, gpu := range b.Of(GPU) {
		links := b.fabricLinks(gpu)
		if sm, count := switchedGPU(b.Nodes[gpu].source); hasSwitchChips && count > 0 && b.Nodes[gpu].source.child("gpu") == nil {
			links = append(links, fabricLink{b.nvswitch, LinkNVLink, count * nvlinkMBs(sm), true})
			b.infof(gpu, "the machine has NVSwitches, assumed %d NVLinks to them", count)
		}
		for _, f := range links {
			link := Link{From: gpu, To: f.to, Kind: f.kind, GBs: float64(f.mbs) / 1000, Assumed: f.assumed}
			k := key{min(gpu, f.to), max(gpu, f.to), f.kind}
			if l, ok := entered[k]; !ok {
				entered[k] = b.addLink(link, "")
			} else if first := &b.Links[l]; first.GBs != link.GBs {
				b.infof(gpu, "it and %s disagree on their link (%g and %g GB/s); taking the lower", b.Nodes[f.to].ID, link.GBs, first.GBs)
				first.GBs = min(first.GBs, link.GBs)
			}
		}
	}
}

func (b *builder) fabricLinks(gpu int) []fabricLink {
	description := b.Nodes[gpu].source.child("gpu")
	if description == nil {
		return nil
	}
	var links []fabricLink
	for _, e := range description.children {
		f := b.sizeFabric(gpu, description, e)
		if f.mbs <= 0 {
			continue
		}
		f.to = b.farEnd(gpu, e)
		if f.to < 0 {
			b.infof(gpu, "its %s to %q leads to no other GPU of this machine; left out", e.name, e.get("target"))
			continue
		}
		if f.assumed {
			b.infof(gpu, "its architecture or %s count is unknown, assumed %g GB/s", e.name, float64(f.mbs)/1000)
		}
		if i := slices.IndexFunc(links, func(o fabricLink) bool { return o.to == f.to && o.kind == f.kind }); i >= 0 {
			links[i].mbs += f.mbs
			links[i].assumed = links[i].assumed || f.assumed
		} else {
			links = append(links, f)
		}
	}
	return links
}

func (b *builder) sizeFabric(gpu int, description, e *element) fabricLink {
	var each int // MB/s
	known := true
	switch e.name {
	case "nvlink":
		likely, _ := switchedGPU(b.Nodes[gpu].source)
		sm := description.number("sm", 0)
		each = nvlinkMBs(cmp.Or(sm, likely))
		known = sm >= 60
	case "xgmi":
		each, known = xgmiMBs(description.get("gcn"))
	case "c2c":
		each = min(e.number("bw", 0), 1e6)
	}
	count := e.number("count", -1)
	if count < 0 || count > maxFabricLinks {
		return fabricLink{kind: LinkKind(e.name), mbs: each, assumed: true}
	}
	return fabricLink{kind: LinkKind(e.name), mbs: count * each, assumed: !known}
}

// farEnd returns the node that a GPU's link leads to, or -1. A switch is known
// by its class alone, since its bus id is mostly absent or made up.
func (b *builder) farEnd(gpu int, e *element) int {
	code := class(e.get("tclass"))
	if e.name == "c2c" || code == classNVCPU {
		return b.Home(gpu)
	}
	peer := b.find(gpu, GPU, e.get("target"))
	switch {
	case peer == gpu:
		return -1
	case peer >= 0 && code != classNVSwitch:
		return peer
	case e.name == "xgmi", strings.HasPrefix(code, "03"), strings.HasPrefix(code, "12"):
		return -1
	}
	if b.nvswitch < 0 {
		b.nvswitch = b.addNode(nil, Node{ID: "nvswitch", Kind: NVSwitch, Index: -1})
	}
	return b.nvswitch
}
