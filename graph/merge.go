package graph

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Merge lays a topology file, g, over a detected machine. What the file
// describes keeps its place and its figures: ports are matched by name, and PCI
// devices by bus id. What it leaves open is filled in, and what it lacks goes
// where it was detected. Devices that only the file has stay; see [Graph.Trim].
// Of an NVLink domain, one host is used.
func (g *Graph) Merge(detected *Graph) *Graph {
	root := g.fullestHost().clone()
	root.notes = append(root.notes, detected.source.notes...)
	m := merger{root: root, byBusID: root.pciByBusID(), byName: map[string][]*element{}, byNUMA: map[int]*element{}}
	for _, net := range root.all("net") {
		m.byName[net.get("name")] = append(m.byName[net.get("name")], net)
	}
	m.numberCPUs(detected.Nodes[0].Index)
	claimed := map[int]bool{}
	for _, cpu := range m.root.children {
		for _, n := range parseMask(cpu.get("affinity")) {
			claimed[n] = true
		}
	}
	for _, cpu := range detected.source.children {
		m.mergeChildren(m.mergeCPU(cpu, claimed), cpu)
	}
	// A switch whose devices the file has moved elsewhere is of no more use.
	m.root.prune(func(e *element) bool {
		return len(e.children) == 0 && (e.name == "nic" || e.name == "pci" && e.detected && kindOf(e) == PCI)
	})
	for _, cpu := range m.root.children {
		fill(cpu, detected.source.children[0], "arch", "vendor", "familyid", "modelid")
	}
	m.flagMissingPorts(detected.source)
	return build(m.root)
}

// flagMissingPorts warns of names that match no port, and so place and size nothing.
func (m *merger) flagMissingPorts(detected *element) {
	var missing, present []string
	for _, net := range detected.all("net") {
		present = append(present, net.get("name"))
	}
	for name := range m.byName {
		// Slingshot's ports, which only a plugin reports, are not among sysfs's.
		if name != "" && !slices.Contains(present, name) && !strings.HasPrefix(name, "cxi") {
			missing = append(missing, name)
		}
	}
	if len(missing) > 0 && len(present) > 0 { // with none at all, sysfs is hidden
		text := fmt.Sprintf("the topology file names %s, which this host lacks; its ports are %s", listNames(missing), listNames(present))
		m.root.notes = append(m.root.notes, Note{Text: text, Warning: true})
	}
}

func listNames(names []string) string {
	const most = 12
	slices.SortFunc(names, compareNames)
	names = slices.Compact(names)
	text := strings.Trim(fmt.Sprintf("%.40q", names[:min(len(names), most)]), "[]")
	if len(names) > most {
		text += fmt.Sprintf(" and %d more", len(names)-most)
	}
	return text
}

// Trim returns a merged graph without the devices that were not detected, and
// the switches that led only to them. Leave it out where sysfs may hide devices
// that are there, as some sandboxes do.
func (g *Graph) Trim() *Graph {
	root := g.source.clone()
	root.prune(func(e *element) bool {
		switch e.name {
		case "net":
			return !e.detected
		case "nic":
			return len(e.children) == 0
		case "pci":
			return !e.detected && e.child("pci") == nil && e.child("nic") == nil
		}
		return false
	})
	return build(root)
}

type merger struct {
	root    *element
	byBusID map[string]*element
	byName  map[string][]*element
	byNUMA  map[int]*element
}

// numberCPUs gives each of the file's NUMA nodes the number to match it by.
// NCCL writes -1 where sysfs names no node. As in Detect, that is taken for the
// first one, unless the file describes the first too.
func (m *merger) numberCPUs(first int) {
	for i, cpu := range slices.Backward(m.root.children) { // of two with one number, the first counts
		id := cpu.number("numaid", i)
		cpu.set("numaid", strconv.Itoa(id))
		m.byNUMA[id] = cpu
	}
	if unknown := m.byNUMA[-1]; unknown != nil && m.byNUMA[first] == nil {
		m.byNUMA[first] = unknown
		unknown.set("numaid", strconv.Itoa(first))
		unknown.infof("the file's NUMA node -1 is assumed to be this one")
	}
}

// mergeCPU leaves the CPUs that the file has claimed with the file's nodes.
func (m *merger) mergeCPU(found *element, claimed map[int]bool) *element {
	cpu := m.byNUMA[found.number("numaid", 0)]
	if cpu == nil {
		cpu = m.root.add(newElement("cpu", "numaid", found.get("numaid")))
	}
	if cpu.get("affinity") == "" && found.get("affinity") != "" {
		cpu.set("affinity", formatMask(slices.DeleteFunc(parseMask(found.get("affinity")), func(n int) bool { return claimed[n] })))
	}
	return cpu
}

func (m *merger) mergeChildren(parent, found *element) {
	for _, child := range found.children {
		switch child.name {
		case "pci":
			m.mergeChildren(m.mergePCI(parent, child), child)
		case "gpu":
			if parent.child("gpu") == nil {
				parent.add(child.clone())
			}
		case "nic":
			for _, net := range child.children {
				m.mergePort(parent, net)
			}
		}
	}
}

func (m *merger) mergePCI(parent, found *element) *element {
	pci := m.byBusID[found.get("busid")]
	if pci == nil {
		return parent.add(found.shallowCopy())
	}
	pci.detected = true
	fill(pci, found, "vendor", "device", "subsystem_vendor", "subsystem_device", "link_speed", "link_width")
	if code := found.get("class"); code != "" {
		pci.set("class", code)
	}
	return pci
}

func (m *merger) mergePort(parent, found *element) {
	named := m.byName[found.get("name")]
	// Dumps renumber ports, so the number only tells those of one name apart.
	port := found.number("rdma_port", 0)
	if same := slices.DeleteFunc(slices.Clone(named), func(net *element) bool { return portNumber(net) != port }); len(same) > 0 {
		named = same
	} else if port > 1 {
		named = nil
	}
	i := slices.IndexFunc(named, func(net *element) bool { return !net.detected })
	if i < 0 {
		parent.ensure("nic").add(found.shallowCopy())
		return
	}
	net := named[i]
	net.detected = true
	fill(net, found, "speed")
	net.set("rdma_port", cmp.Or(found.get("rdma_port"), "0"))
	net.set("rdma", found.get("rdma"))
	net.set("state", cmp.Or(found.get("state"), "up"))
}

// fill copies the values that a file left out, or gave as unknown.
func fill(e, found *element, keys ...string) {
	for _, key := range keys {
		known := e.get(key) != ""
		switch key {
		case "link_speed":
			known = linkSpeed(e.get(key)) > 0
		case "link_width":
			known = linkWidth(e.get(key)) > 0
		case "speed":
			known = portMbps(e) > 0
		}
		if value := found.get(key); value != "" && !known {
			e.set(key, value)
		}
	}
}
