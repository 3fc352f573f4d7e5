package graph

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// builder turns elements into nodes and links.
type builder struct {
	*Graph
	ids      map[string]int  // how often each ID was asked for
	ports    map[string]bool // those already entered
	wires    map[string]int  // the first link of each shared wire
	byBusID  map[address]int // the first; bus ids repeat in some files
	nvswitch int             // the node, or -1
	host     int             // of the nodes being added
}

type address struct {
	host  int
	kind  Kind
	busID string
}

func build(root *element) *Graph {
	if root.child("cpu") == nil {
		root.add(newElement("cpu", "numaid", "0"))
		root.infof("no NUMA node is described; assuming one")
	}
	b := builder{
		Graph: &Graph{source: root}, nvswitch: -1,
		ids: map[string]int{}, ports: map[string]bool{}, wires: map[string]int{}, byBusID: map[address]int{},
	}
	b.Notes = slices.Clone(root.notes)
	hosts := numberHosts(root.children)
	for i, cpu := range root.children {
		b.host = hosts[i]
		id := cpu.number("numaid", i)
		node := b.addNode(cpu, Node{
			ID: "cpu:" + strconv.Itoa(id), Kind: CPU, Index: id, CPUs: parseMask(cpu.get("affinity")),
			Name: strings.TrimSpace(cmp.Or(cpu.get("vendor"), cpu.get("arch"))),
		})
		b.addChildren(node, cpu)
	}
	b.host = 0
	for _, kind := range []Kind{GPU, NIC} { // their drivers number them by bus id
		b.number(kind, func(x, y *Node) int { return cmp.Compare(x.BusID, y.BusID) })
	}
	b.linkCPUs()
	b.linkGPUs()
	b.linkSwitches()
	b.choosePorts()
	b.flagNarrowSwitches()
	if slices.Max(hosts) > 0 {
		b.flagGPUsOutsideTheDomain()
	}
	return b.Graph
}

func (b *builder) addNode(source *element, node Node) int {
	node.Host = b.host
	if node.Host > 0 {
		node.ID += "@" + strconv.Itoa(node.Host)
	}
	for wanted := node.ID; b.ids[node.ID] > 0; {
		b.ids[wanted]++
		node.ID = fmt.Sprintf("%s#%d", wanted, b.ids[wanted])
	}
	b.ids[node.ID]++
	node.source = source
	node.Up = -1
	index := len(b.Nodes)
	b.Nodes = append(b.Nodes, node)
	b.adjacent = append(b.adjacent, nil)
	if node.BusID != "" && b.find(index, node.Kind, node.BusID) < 0 {
		b.byBusID[address{node.Host, node.Kind, node.BusID}] = index
	}
	if source != nil {
		for _, note := range source.notes {
			if note.Warning && source.name == "pci" && leadsToC2C(source) {
				continue // detection found its link narrow
			}
			note.Node = node.ID
			b.Notes = append(b.Notes, note)
		}
	}
	return index
}

func (b *builder) infof(node int, format string, args ...any) {
	b.Notes = append(b.Notes, Note{Node: b.Nodes[node].ID, Text: fmt.Sprintf(format, args...)})
}

func (b *builder) warnf(node int, format string, args ...any) {
	b.Notes = append(b.Notes, Note{Node: b.Nodes[node].ID, Text: fmt.Sprintf(format, args...), Warning: true})
}

// addLink enters a link. Links that give the same wire share their bandwidth.
func (b *builder) addLink(link Link, wire string) int {
	index := len(b.Links)
	link.Wire = index
	if first, shared := b.wires[wire]; shared {
		link.Wire = first
	} else if wire != "" {
		b.wires[wire] = index
	}
	b.Links = append(b.Links, link)
	b.adjacent[link.From] = append(b.adjacent[link.From], index)
	b.adjacent[link.To] = append(b.adjacent[link.To], index)
	return index
}

func (b *builder) addChildren(parent int, e *element) {
	for _, child := range e.children {
		switch child.name {
		case "pci":
			b.addPCI(parent, child)
		case "nic":
			for _, net := range child.children {
				b.addPort(parent, net)
			}
		}
	}
}

func (b *builder) addPCI(parent int, pci *element) {
	kind := kindOf(pci)
	if kind == NVSwitch && b.nvswitch >= 0 {
		b.addChildren(parent, pci)
		return
	}
	id := pci.get("busid")
	node := b.addNode(pci, Node{ID: string(kind) + ":" + id, Kind: kind, BusID: id, Name: describe(pci), Index: -1})
	link := Link{From: parent, To: node, Kind: LinkPCI}
	link.GBs, link.Assumed = b.sizePCI(node, pci)
	link.Internal = kind == PCI && b.Nodes[parent].Kind == PCI && isOneSwitch(b.Nodes[parent].source, pci)
	wire := ""
	if slot := pci.get("slot"); slot != "" {
		wire = fmt.Sprint("slot ", parent, " ", slot)
	}
	b.Nodes[node].Up = b.addLink(link, wire)

	switch kind {
	case NVSwitch:
		b.nvswitch = node
		node = parent
	case GPU:
		b.Nodes[node].Index = pci.child("gpu").number("dev", -1)
		if parts := len(pci.named("gpu")); parts > 1 {
			b.infof(node, "its %d partitions count as one GPU", parts)
		}
		node = parent // PCI traffic does not pass through a GPU
	case PCI:
		if code := class(pci.get("class")); !strings.HasPrefix(code, "06") && code != "080100" {
			b.infof(node, "class %q is no GPU, NIC or switch; assuming a bridge", pci.get("class"))
		}
	}
	b.addChildren(node, pci)
}

// describe names a device by its architecture, or else by its PCI ids.
func describe(pci *element) string {
	gpu := pci.child("gpu")
	switch {
	case gpu.get("gcn") != "":
		return "gfx" + strings.TrimPrefix(gpu.get("gcn"), "gfx")
	case gpu.number("sm", 0) > 0:
		return fmt.Sprint("sm", gpu.number("sm", 0))
	case pci.id("vendor") >= 0 && pci.id("device") >= 0:
		return fmt.Sprintf("%04x:%04x", pci.id("vendor"), pci.id("device"))
	}
	return ""
}

func (b *builder) sizePCI(node int, pci *element) (gbs float64, assumed bool) {
	rate := laneRates[linkSpeed(pci.get("link_speed"))]
	lanes := linkWidth(pci.get("link_width"))
	var guesses []string
	if rate == 0 {
		guesses = append(guesses, unknown("PCI speed", pci.get("link_speed"))+", assumed 8 GT/s")
	}
	if lanes == 0 {
		guesses = append(guesses, unknown("PCI width", pci.get("link_width"))+", assumed x16")
	}
	if guesses != nil {
		b.infof(node, "%s", strings.Join(guesses, "; "))
	}
	return pciGBs(cmp.Or(lanes, defaultLanes), cmp.Or(rate, defaultLaneRate)), guesses != nil
}

func unknown(what, value string) string {
	if value == "" || value == "0" {
		return what + " unknown"
	}
	return fmt.Sprintf("%s %.40q unknown", what, value)
}

// number gives the lowest free indexes, in order, to the nodes that a file gave
// none or a repeated one. Ports may repeat theirs, which is their device's.
func (b *builder) number(kind Kind, order func(x, y *Node) int) {
	var unnumbered []*Node
	taken := map[[2]int]bool{} // by host and index
	for _, i := range b.Of(kind) {
		if n := &b.Nodes[i]; n.Index < 0 || taken[[2]int{n.Host, n.Index}] && kind != Net {
			unnumbered = append(unnumbered, n)
		} else {
			taken[[2]int{n.Host, n.Index}] = true
		}
	}
	slices.SortStableFunc(unnumbered, order)
	next := map[int]int{} // by host
	for _, n := range unnumbered {
		for taken[[2]int{n.Host, next[n.Host]}] {
			next[n.Host]++
		}
		n.Index = next[n.Host]
		next[n.Host]++
	}
}

func (b *builder) linkCPUs() {
	cpus := b.Of(CPU)
	speeds := make([]float64, len(cpus))
	for i, cpu := range cpus {
		speeds[i] = sysGBs(b.Nodes[cpu].source)
		if speeds[i] == 0 && len(cpus) > 1 {
			b.infof(cpu, "processor unknown, assumed %d GB/s to other NUMA nodes", defaultSysGBs)
		}
		for j := range i {
			if b.Nodes[cpus[j]].Host != b.Nodes[cpu].Host {
				continue
			}
			b.addLink(Link{
				From: cpus[j], To: cpu, Kind: LinkSys,
				GBs:     min(cmp.Or(speeds[i], defaultSysGBs), cmp.Or(speeds[j], defaultSysGBs)),
				Assumed: speeds[i] == 0 || speeds[j] == 0,
			}, "")
		}
	}
}

// find returns the node of a kind at a bus id on the host of from, or -1.
func (b *builder) find(from int, kind Kind, id string) int {
	if node, ok := b.byBusID[address{b.Nodes[from].Host, kind, id}]; ok {
		return node
	}
	return -1
}

// maxSideLinks bounds the search for a path, which has to try every one. Real hosts have a few.
const maxSideLinks = 32

// linkSwitches enters the side links between PCI switches.
func (b *builder) linkSwitches() {
	linked := map[[2]int]bool{}
	for _, from := range b.Of(PCI) {
		for _, side := range b.Nodes[from].source.named("pcilink") {
			to := b.find(from, PCI, side.get("target"))
			pair := [2]int{min(from, to), max(from, to)}
			if to < 0 || to == from || linked[pair] {
				continue
			}
			if len(linked) == maxSideLinks {
				b.warnf(from, "more side links between switches than the limit of %d; the rest are left out", maxSideLinks)
				return
			}
			linked[pair] = true
			b.sideEnds = append(b.sideEnds, from, to)
			gbs := max(b.Links[b.Nodes[from].Up].GBs, b.Links[b.Nodes[to].Up].GBs)
			b.addLink(Link{From: pair[0], To: pair[1], Kind: LinkPCI, GBs: gbs, Assumed: true, Internal: true}, "")
			b.infof(from, "side link to %s assumed to limit nothing", b.Nodes[to].ID)
		}
	}
}

// Hypervisors make up switches and ports that claim Gen1 x1, above devices
// hundreds of times faster. Real designs stay under this ratio.
const implausibleRatio = 16

func implausible(above, device float64) string {
	return fmt.Sprintf("%g GB/s above a device of %g GB/s is implausible; if the link is emulated, "+
		"give its link_speed and link_width in a WEFT_TOPO_FILE", above, device)
}

func (b *builder) flagNarrowSwitches() {
	for _, node := range b.Of(PCI) {
		up := b.Links[b.Nodes[node].Up]
		widest := 0.0
		for _, l := range b.adjacent[node] {
			if link := b.Links[l]; link.From == node && !link.Assumed {
				widest = max(widest, link.GBs)
			}
		}
		if !up.Internal && widest >= implausibleRatio*up.GBs && !leadsToC2C(b.Nodes[node].source) {
			b.warnf(node, "%s", implausible(up.GBs, widest))
		}
	}
}
