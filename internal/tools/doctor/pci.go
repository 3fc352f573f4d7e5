package doctor

import (
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
)

const pciDevices = "sys/bus/pci/devices"

// pciLink is a speed and a width; either is 0 where sysfs does not say.
type pciLink struct{ gts, lanes float64 }

func (l pciLink) String() string { return fmt.Sprintf("%g GT/s x%g", l.gts, l.lanes) }

func (l pciLink) known() bool { return l.gts > 0 && l.lanes > 0 && l.lanes <= 32 }

func readPCILink(root fs.FS, dir, kind string) pciLink {
	number := func(name string) (n float64) {
		if f, err := root.Open(path.Join(dir, name)); err == nil {
			defer f.Close()
			_, _ = fmt.Fscanf(io.LimitReader(f, 64), "%f", &n) // "Unknown" leaves 0.
		}
		return n
	}
	return pciLink{number(kind + "_link_speed"), number(kind + "_link_width")}
}

// checkPCI compares each link's training with what its two ends can do.
func (r *Report) checkPCI(root fs.FS, g *graph.Graph) {
	const check = "pci"
	checked, before := 0, len(r.Findings)
	for i, n := range g.Nodes {
		dir := path.Join(pciDevices, n.BusID)
		now, best := readPCILink(root, dir, "current"), readPCILink(root, dir, "max")
		if n.BusID == "" || !now.known() || !best.known() {
			continue
		}
		checked++
		own := best
		if target, err := fs.ReadLink(root, dir); err == nil {
			if slot := readPCILink(root, path.Join(pciDevices, path.Base(path.Dir(target))), "max"); slot.known() {
				best = pciLink{min(best.gts, slot.gts), min(best.lanes, slot.lanes)}
			}
		}
		name := describePCI(g, i)
		switch {
		case now.lanes < best.lanes || now.gts < best.gts && n.Kind != graph.GPU:
			level := Warning
			if carriesItsPorts(g, i, now) {
				level = Note // Adapters inside a chipset report a token link.
			}
			r.add(check, level, "reseat the card or its riser, and check the slot's speed and bifurcation in the firmware",
				"%s trained at %v, below its maximum of %v", name, now, best)
		case now.gts < best.gts:
			r.add(check, Note, "an idle GPU slows its link to save power: check again under load, and reseat it if it stays so",
				"%s runs at %v, below its maximum of %v", name, now, best)
		case best != own:
			r.add(check, Note, "move it to a faster slot, if the host has one", "%s can do %v, but its slot only %v", name, own, best)
		}
	}
	switch {
	case checked == 0:
		r.ok(check, "sysfs shows no PCI link of a GPU or NIC to check")
	case len(r.Findings) == before:
		r.ok(check, "%s at full speed and width", human.Count(checked, "link"))
	}
}

// portsAt returns the interfaces and RDMA ports of a PCI function.
func portsAt(g *graph.Graph, node int) []graph.Node {
	var ports []graph.Node
	for _, port := range g.Of(graph.Net) {
		if g.Links[g.Nodes[port].Up].From == node {
			ports = append(ports, g.Nodes[port])
		}
	}
	return ports
}

// carriesItsPorts reports whether a link is known to be enough for each port.
func carriesItsPorts(g *graph.Graph, node int, link pciLink) bool {
	const gbsPerGTs = 0.075 // what a lane delivers, at worst
	ports := portsAt(g, node)
	return ports != nil && !slices.ContainsFunc(ports, func(port graph.Node) bool {
		speed := g.Links[port.Up]
		return !port.Down && (speed.Assumed || speed.GBs > link.gts*link.lanes*gbsPerGTs)
	})
}

// describePCI names a function by the ports that it carries.
func describePCI(g *graph.Graph, node int) string {
	var ports []string
	for _, port := range portsAt(g, node) {
		ports = append(ports, port.Name)
	}
	name := strings.ToUpper(string(g.Nodes[node].Kind)) + " " + g.Nodes[node].BusID
	if ports != nil {
		name += " (" + strings.Join(ports, ", ") + ")"
	}
	return name
}
