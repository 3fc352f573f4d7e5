package graph

import (
	"cmp"
	"path"
	"strconv"
)

// Port is an interface or RDMA port as a transport knows it.
type Port struct {
	Name    string
	Port    int    // of an RDMA device, from 1; otherwise 0
	PCIPath string // its sysfs folder, if it is on a PCI function
}

// WithPorts returns a detected machine with the given ports in place of those
// in sysfs, which lacks a plugin's and may show another network namespace's.
// A port on no known PCI function hangs from the first NUMA node. Their speeds
// are assumed, until a topology file is merged that gives them.
func (g *Graph) WithPorts(ports []Port) *Graph {
	root := g.source.clone()
	root.prune(func(e *element) bool { return e.name == "net" })
	byBusID := root.pciByBusID()
	for _, port := range ports {
		parent := root.children[0]
		if chain := pciChain(path.Clean(port.PCIPath)); len(chain) > 0 {
			parent = cmp.Or(byBusID[canonical("busid", path.Base(chain[len(chain)-1]))], parent)
		}
		rdmaPort := ""
		if port.Port > 0 {
			rdmaPort = strconv.Itoa(port.Port)
		}
		parent.ensure("nic").add(newPort(port.Name, 0, rdmaPort))
	}
	return build(root)
}
