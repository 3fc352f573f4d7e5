package graph

import (
	"cmp"
	"fmt"
	"io/fs"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
)

const (
	nodeDir = "sys/devices/system/node"
	pciDir  = "sys/bus/pci/devices"
)

// Detect reads a machine from a tree that holds sys/ and proc/: os.DirFS("/"),
// or a snapshot. It never fails; what it cannot read gets a default and a note.
func Detect(root fs.FS) *Graph {
	d := detector{
		sysfs:  sysfs{root: root, resolved: map[string]string{}},
		system: newElement("system"),
		byNUMA: map[int]*element{},
		byPCI:  map[string]*element{},
	}
	d.readCPUs()
	d.readPCI()
	d.readRDMA()
	d.readInterfaces()
	d.readXGMI()
	return build(d.system)
}

type detector struct {
	sysfs
	system *element
	numa   []int            // every NUMA node, in the order of the distance files
	byNUMA map[int]*element // those that have CPUs
	byPCI  map[string]*element
}

func (d *detector) readCPUs() {
	model := d.readModel()
	addCPU := func(id int, cpus []int) {
		cpu := newElement("cpu", "numaid", strconv.Itoa(id))
		if len(cpus) > 0 {
			cpu.set("affinity", formatMask(cpus))
		}
		cpu.attrs = append(cpu.attrs, model...)
		d.byNUMA[id] = d.system.add(cpu)
	}
	var memoryOnly []int
	for _, name := range d.list(nodeDir) {
		id, err := strconv.Atoi(strings.TrimPrefix(name, "node"))
		if err != nil {
			continue
		}
		d.numa = append(d.numa, id)
		dir := path.Join(nodeDir, name)
		cpus := d.readCPUSet(dir, "cpumap", "cpulist")
		if len(cpus) > 0 || !d.exists(dir, "cpumap") && !d.exists(dir, "cpulist") {
			addCPU(id, cpus)
		} else {
			memoryOnly = append(memoryOnly, id)
		}
	}
	if len(memoryOnly) > 0 {
		d.system.infof("NUMA nodes %v have no CPU, so no rank can run there; left out", memoryOnly)
	}
	if len(d.byNUMA) == 0 {
		addCPU(0, parseList(d.read("sys/devices/system/cpu", "online")))
		if len(d.list(pciDir)) > 0 {
			d.system.infof("sysfs shows no NUMA node; assuming one")
		}
	}
}

func (d *detector) readCPUSet(dir, mask, list string) []int {
	if cpus := parseMask(d.read(dir, mask)); len(cpus) > 0 {
		return cpus
	}
	return parseList(d.read(dir, list))
}

// readModel goes by the tree alone, since a snapshot may be of another architecture.
func (d *detector) readModel() []attribute {
	info := d.fields("proc", "cpuinfo", ":")
	switch {
	case info["CPU implementer"] != "":
		return []attribute{{"arch", "arm64"}}
	case strings.HasPrefix(info["cpu"], "POWER"):
		return []attribute{{"arch", "ppc64"}}
	case info["cpu family"] != "":
		return newElement("cpu", "arch", "x86_64", "vendor", canonical("vendor", info["vendor_id"]),
			"familyid", info["cpu family"], "modelid", info["model"]).attrs
	}
	return nil
}

// readPCI adds the GPUs, NICs and NVSwitches, and the switches above them.
func (d *detector) readPCI() {
	names := d.list(pciDir)
	if len(names) == 0 {
		d.system.infof("sysfs shows no PCI devices; assuming a flat machine")
	}
	slices.Sort(names)
	for _, name := range names {
		dir := d.resolve(path.Join(pciDir, name))
		code := class(d.read(dir, "class"))
		if !hasPrefix(code, []string{"02", "03", "0c06", "12", classNVSwitch}) {
			continue
		}
		identity := d.identify(dir)
		switch {
		case strings.HasPrefix(code, "12") && identity.id("vendor") == vendorAMD:
			d.addChain(pciChain(dir)).ensure("gpu") // Instinct boards call themselves accelerators
		case kindOf(identity) != PCI:
			d.addChain(pciChain(dir))
		case strings.HasPrefix(code, "03"):
			d.system.infof("%s is a console display, not a GPU; left out", name)
		}
	}
}

func (d *detector) identify(dir string) *element {
	pci := newElement("pci", "busid", canonical("busid", path.Base(dir)))
	for _, key := range []string{"class", "vendor", "device", "subsystem_vendor", "subsystem_device"} {
		if value := d.read(dir, key); parseHex(value, -1) >= 0 {
			pci.set(key, canonical(key, value))
		}
	}
	pci.detected = true
	return pci
}

// addChain returns the element of the last function in a chain, or of the first
// CPU for an empty chain. A link joins a function to the port above it, so each
// step towards the CPU takes two off the chain.
func (d *detector) addChain(chain []string) *element {
	if len(chain) == 0 {
		return d.system.children[0]
	}
	dir := chain[len(chain)-1]
	id := canonical("busid", path.Base(dir))
	if pci := d.byPCI[id]; pci != nil {
		return pci
	}
	pci := d.identify(dir)
	ends := chain[max(0, len(chain)-2):]
	d.sizeLink(pci, ends)
	var parent *element
	if len(chain) > 2 {
		parent = d.addChain(chain[:len(chain)-2])
	} else {
		parent = d.numaNodeOf(pci, chain)
	}
	// The functions of a NIC share the one link of the PCIe port above them.
	if len(ends) == 2 && kindOf(pci) == NIC && linkSpeed(d.read(ends[0], "max_link_speed")) > 0 {
		pci.set("slot", path.Base(ends[0]))
	}
	d.byPCI[id] = parent.add(pci)
	return pci
}

// sizeLink takes what both ends can do. An idle device slows its link to save
// power, so the current speed says nothing; a lost lane is worth a note.
func (d *detector) sizeLink(pci *element, ends []string) {
	var gts, own float64
	var lanes int
	for _, end := range ends {
		if pci.id("vendor") == vendorVirtio {
			break // it has no link, and the figures that it shows limit nothing
		}
		speed := linkSpeed(d.read(end, "max_link_speed"))
		width := linkWidth(d.read(end, "max_link_width"))
		gts = lower(gts, speed)
		lanes = lower(lanes, width)
		own = pciGBs(width, laneRates[speed])
	}
	if gbs := pciGBs(lanes, laneRates[gts]); own > 0 && own >= implausibleRatio*gbs {
		pci.notes = append(pci.notes, Note{Text: implausible(gbs, own), Warning: true})
	}
	pci.set("link_speed", spellSpeed(gts))
	pci.set("link_width", strconv.Itoa(lanes))
	if now := linkWidth(d.read(ends[len(ends)-1], "current_link_width")); now > 0 && now < lanes {
		pci.infof("its link runs at x%d now, though both ends can do x%d", now, lanes)
	}
}

// lower returns the lower of two readings, of which 0 is unknown.
func lower[T int | float64](a, b T) T { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// numaNodeOf finds the NUMA node of a function next to the root.
func (d *detector) numaNodeOf(pci *element, chain []string) *element {
	for _, dir := range slices.Backward(chain) {
		if id, err := strconv.Atoi(d.read(dir, "numa_node")); err == nil && id >= 0 {
			if cpu := cmp.Or(d.byNUMA[id], d.nearest(id)); cpu != nil {
				return cpu
			}
		}
	}
	local := d.readCPUSet(chain[len(chain)-1], "local_cpus", "local_cpulist")
	var candidates []*element
	for _, cpu := range d.system.children {
		if slices.ContainsFunc(parseMask(cpu.get("affinity")), func(n int) bool { return slices.Contains(local, n) }) {
			candidates = append(candidates, cpu)
		}
	}
	if len(candidates) == 0 {
		candidates = d.system.children
	}
	if len(candidates) > 1 {
		pci.infof("NUMA node unknown, assumed %s", candidates[0].get("numaid"))
	}
	return candidates[0]
}

// nearest returns the NUMA node with CPUs that is closest to one without, or nil.
func (d *detector) nearest(id int) (best *element) {
	shortest := math.MaxInt
	for i, field := range strings.Fields(d.read(nodeDir, fmt.Sprintf("node%d/distance", id))) {
		if distance, err := strconv.Atoi(field); err == nil && distance < shortest && i < len(d.numa) && d.byNUMA[d.numa[i]] != nil {
			best = d.byNUMA[d.numa[i]]
			shortest = distance
		}
	}
	return best
}

// readXGMI takes the links between AMD GPUs from their compute driver.
func (d *detector) readXGMI() {
	const nodes = "sys/class/kfd/kfd/topology/nodes"
	const xgmiType = "11"
	gpus := map[string]*element{}
	for _, name := range d.list(nodes) {
		properties := d.fields(path.Join(nodes, name), "properties", " ")
		number := func(key string) int { return int(quantity(properties[key])) }
		at := number("location_id") // bus<<8 | device<<3 | function
		version := number("gfx_target_version")
		pci := d.byPCI[fmt.Sprintf("%04x:%02x:%02x.%x", number("domain"), at>>8, at>>3&31, at&7)]
		if pci != nil && version > 0 && pci.child("gpu").get("gcn") == "" {
			pci.ensure("gpu").set("gcn", fmt.Sprintf("gfx%d%x%x", version/10000, version/100%100, version%100))
			gpus[name] = pci
		}
	}
	for _, name := range d.list(nodes) {
		links := path.Join(nodes, name, "io_links")
		for _, link := range d.list(links) {
			properties := d.fields(path.Join(links, link), "properties", " ")
			from, to := gpus[name], gpus[properties["node_to"]]
			// The driver also lists peers that are several hops away, at a higher weight.
			if from != nil && to != nil && properties["type"] == xgmiType && quantity(properties["weight"]) <= 15 {
				from.child("gpu").add(newElement("xgmi", "target", to.get("busid"), "count", "1", "tclass", to.get("class")))
			}
		}
	}
}
