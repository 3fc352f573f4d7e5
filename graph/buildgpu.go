package graph

import (
	"cmp"
	"slices"
	"strings"
)

// maxFabricLinks bounds the count of an nvlink, xgmi or c2c element.
const maxFabricLinks = 1024

// linkGPUs adds NVLink, xGMI and C2C. Both GPUs describe a link between them;
// it is added once, at the lower figure.
func (b *builder) linkGPUs() {
	added := map[Link]int{} // by kind and ends
	hasSwitchChips := b.nvswitch >= 0
	for _, gpu := range b.Of(GPU) {
		var links []Link
		if description := b.Nodes[gpu].source.child("gpu"); description != nil {
			links = b.fabricLinks(gpu, description)
		} else if sm, count := switchedGPU(b.Nodes[gpu].source); hasSwitchChips && count > 0 {
			links = []Link{{From: gpu, To: b.nvswitch, Kind: LinkNVLink, GBs: float64(count*nvlinkMBs(sm)) / 1000, Assumed: true}}
			b.infof(gpu, "the machine has NVSwitches, assumed %d NVLinks to them", count)
		}
		for _, link := range links {
			key := Link{From: min(gpu, link.To), To: max(gpu, link.To), Kind: link.Kind}
			if l, ok := added[key]; !ok {
				added[key] = b.addLink(link, "")
			} else if first := &b.Links[l]; first.GBs != link.GBs {
				b.infof(gpu, "it and %s disagree on their link (%g and %g GB/s); taking the lower", b.Nodes[link.To].ID, link.GBs, first.GBs)
				first.GBs = min(first.GBs, link.GBs)
			}
		}
	}
}

// fabricLinks adds up what one GPU says of its links, by kind and far end.
func (b *builder) fabricLinks(gpu int, description *element) (links []Link) {
	for _, e := range description.children {
		mbs, known := fabricMBs(b.Nodes[gpu].source, e)
		if mbs <= 0 {
			continue
		}
		to := b.farEnd(gpu, e)
		if to < 0 {
			b.infof(gpu, "its %s to %q leads to no other GPU of this machine; left out", e.name, e.get("target"))
			continue
		}
		if !known {
			b.infof(gpu, "its architecture or %s count is unknown, assumed %g GB/s", e.name, float64(mbs)/1000)
		}
		i := slices.IndexFunc(links, func(l Link) bool { return l.To == to && l.Kind == LinkKind(e.name) })
		if i < 0 {
			i = len(links)
			links = append(links, Link{From: gpu, To: to, Kind: LinkKind(e.name)})
		}
		links[i].GBs = toGBs(toUnits(links[i].GBs) + int64(mbs)*1000) // in whole units, so that the sum is exact
		links[i].Assumed = links[i].Assumed || !known
	}
	return links
}

// fabricMBs gives the bandwidth of an nvlink, xgmi or c2c element of a GPU.
func fabricMBs(pci, e *element) (mbs int, known bool) {
	switch gpu := pci.child("gpu"); e.name {
	case "nvlink":
		likely, _ := switchedGPU(pci)
		mbs = nvlinkMBs(cmp.Or(gpu.number("sm", 0), likely))
		known = gpu.number("sm", 0) >= 60
	case "xgmi":
		mbs, known = xgmiMBs(gpu.get("gcn"))
	case "c2c":
		mbs = min(e.number("bw", 0), 1e6)
		known = true
	}
	if count := e.number("count", -1); count >= 0 && count <= maxFabricLinks {
		return count * mbs, known
	}
	return mbs, false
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
