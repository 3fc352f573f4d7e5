package graph

import (
	"math"
	"path"
	"strconv"
	"strings"
)

const (
	netDir  = "sys/class/net"
	rdmaDir = "sys/class/infiniband"
)

// Detected ports carry attributes of our own, which NCCL ignores: rdma,
// rdma_port, virtual and state. They get no dev, port or guid, since NCCL
// numbers those its own way and would keep ours.

func (d *detector) readRDMA() {
	for _, name := range d.list(rdmaDir) {
		device := path.Join(rdmaDir, name)
		for _, port := range d.list(path.Join(device, "ports")) {
			dir := path.Join(device, "ports", port)
			if !d.exists(dir, "rate") && len(d.chainOf(device)) == 0 {
				continue // no adapter stands behind it
			}
			net := newPort(name, quantity(d.read(dir, "rate"))*1000, port)
			if state := d.read(dir, "state"); state != "" && !strings.Contains(strings.ToUpper(state), "ACTIVE") {
				net.set("state", "down")
			}
			d.addChain(d.chainOf(device)).ensure("nic").add(net)
		}
	}
}

func (d *detector) readInterfaces() {
	for _, name := range d.list(netDir) {
		dir := path.Join(netDir, name)
		net := newPort(name, quantity(d.read(dir, "speed")), "")
		if strings.Contains(d.read(dir, "operstate"), "down") || d.read(dir, "carrier") == "0" {
			net.set("state", "down")
		}
		chain := d.chainOf(dir)
		if len(chain) == 0 && !d.exists(dir, "device") {
			net.set("virtual", "1")
		}
		d.addChain(chain).ensure("nic").add(net)
	}
}

// chainOf finds the PCI functions above an entry of sys/class, which is a link
// into sys/devices or, in some snapshots, a folder with a link named device.
func (d *detector) chainOf(entry string) []string {
	for _, dir := range []string{entry, path.Join(entry, "device")} {
		if chain := pciChain(d.resolve(dir)); len(chain) > 0 {
			return chain
		}
	}
	if id, ok := busID(d.fields(entry, "device/uevent", "=")["PCI_SLOT_NAME"]); ok {
		return pciChain(d.resolve(path.Join(pciDir, id)))
	}
	return nil
}

// newPort describes an RDMA port, or an interface if rdmaPort is empty.
func newPort(name string, mbps float64, rdmaPort string) *element {
	net := newElement("net", "name", name, "rdma", "0", "rdma_port", rdmaPort)
	if rdmaPort != "" {
		net.set("rdma", "1")
	}
	if mbps >= 1 && mbps < math.MaxInt32 && mbps != 0xffff {
		net.set("speed", strconv.Itoa(int(math.Round(mbps))))
	}
	net.detected = true
	return net
}
