package graph

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Defaults for what a machine or a file does not say.
const (
	defaultLaneRate = 60 // Gen3
	defaultLanes    = 16
	defaultPortMbps = 10000
	defaultSysGBs   = 16
)

const (
	vendorNVIDIA = 0x10de
	vendorAMD    = 0x1002
	vendorIntel  = 0x8086
	vendorVirtio = 0x1af4
)

// laneRates gives what a PCI lane carries at each speed in GT/s, in NCCL's
// unit of 100 Mbit/s after protocol overhead.
var laneRates = map[float64]int{2.5: 15, 5: 30, 8: 60, 16: 120, 32: 240, 64: 480}

func pciGBs(lanes, laneRate int) float64 { return float64(lanes*laneRate) / 80 }

var leadingNumber = regexp.MustCompile(`^[0-9]+([.,][0-9]+)?`)

// quantity reads the number that starts text such as "16.0 GT/s PCIe", or gives 0.
func quantity(text string) float64 {
	f, err := strconv.ParseFloat(strings.Replace(leadingNumber.FindString(text), ",", ".", 1), 64)
	if err != nil {
		return 0
	}
	return f
}

// linkSpeed returns a known PCI speed in GT/s, or 0.
func linkSpeed(text string) float64 {
	if gts := quantity(text); laneRates[gts] > 0 {
		return gts
	}
	return 0
}

// spellSpeed writes a PCI speed in the one form that NCCL knows for all of them.
func spellSpeed(gts float64) string {
	if gts == 0 {
		return ""
	}
	return fmt.Sprintf("%.1f GT/s PCIe", gts)
}

// linkWidth returns a number of lanes, or 0. Devices with no link of their own
// report 0, 63 or 255.
func linkWidth(text string) int {
	if lanes := quantity(strings.TrimLeft(text, "xX")); lanes <= 32 {
		return int(lanes)
	}
	return 0
}

// portMbps returns a port's speed, or 0. Drivers say "unknown" with -1 in a
// field of 16 or 32 bits.
func portMbps(net *element) int {
	if mbps := net.number("speed", 0); mbps > 0 && mbps != 0xffff {
		return mbps
	}
	return 0
}

// class returns a PCI class as six hex digits, or "".
func class(text string) string {
	digits := strings.TrimPrefix(strings.ToLower(text), "0x")
	switch {
	case parseHex(digits, -1) < 0 || len(digits) > 6:
		return ""
	case len(digits)%2 == 1: // the leading zero was dropped
		digits = "0" + digits
	}
	return (digits + "0000")[:6]
}

// Classes of the far end of an NVLink.
const (
	classNVSwitch = "068000"
	classNVCPU    = "068001"
)

// consoleVendors make display chips that only draw a console: board
// controllers, and the adapters that hypervisors emulate.
var consoleVendors = []int{
	0x1a03, 0x102b, 0x18ca, 0x126f, 0x19e5, 0x1039, 0x5333, 0x1bd4, 0x0014, // ASPEED, Matrox, XGI, SMI, Huawei, SiS, S3, Inspur, Loongson
	0x1234, vendorVirtio, 0x1b36, 0x1013, 0x15ad, 0x1414, 0x80ee, // QEMU, virtio, QXL, Cirrus, VMware, Hyper-V, VirtualBox
	0x1d0f, 0x1ae0, 0x5853, 0x1ab8, 0xfb5d, // Amazon, Google, Xen, Parallels, bhyve
}

func isConsole(pci *element) bool {
	switch vendor := pci.id("vendor"); vendor {
	case vendorAMD: // ES1000, Rage XL and Radeon 7000, on old server boards
		return slices.Contains([]int{0x515e, 0x4752, 0x5159}, pci.id("device"))
	case vendorIntel: // the graphics in the processor
		return pci.get("busid") == "0000:00:02.0"
	default:
		return slices.Contains(consoleVendors, vendor)
	}
}

// kindOf tells what a pci element is. What it holds counts for more than its class.
func kindOf(pci *element) Kind {
	code := class(pci.get("class"))
	switch {
	case pci.child("gpu") != nil:
		return GPU
	case pci.child("nic") != nil, strings.HasPrefix(code, "02"), strings.HasPrefix(code, "0c06"):
		return NIC
	case strings.HasPrefix(code, "03") && !isConsole(pci):
		return GPU
	case code == classNVSwitch && (pci.id("vendor") == vendorNVIDIA || pci.id("vendor") < 0):
		return NVSwitch // the class means "other bridge", which chipsets use too
	}
	return PCI
}

// isOneSwitch reports whether two nested switches are levels of one Broadcom
// Gen4 or Gen5 chip, which carries full bandwidth between all its ports.
func isOneSwitch(upper, lower *element) bool {
	const broadcom = 0x1000
	is := func(pci *element, device, level int) bool {
		return pci.id("vendor") == broadcom && pci.id("device") == device &&
			pci.id("subsystem_vendor") == broadcom && pci.id("subsystem_device")>>12 == level
	}
	return is(upper, 0xc010, 0xa) && is(lower, 0xc010, 0xa) || is(upper, 0xc030, 0) && is(lower, 0xc030, 1)
}

// sysGBs gives the bandwidth between NUMA nodes for a kind of processor, or 0.
func sysGBs(cpu *element) float64 {
	arch := cpu.get("arch")
	family, model := cpu.number("familyid", 0), cpu.number("modelid", 0)
	vendor := cpu.get("vendor")
	intel := vendor == "GenuineIntel"
	zhaoxin := vendor == "CentaurHauls" || vendor == "  Shanghai  "
	switch {
	case strings.HasPrefix(arch, "ppc"):
		return 32
	case intel && (family == 6 && model >= 0xcf || family > 15): // Emerald Rapids, and the families that follow 6
		return 40
	case intel && family == 6 && model >= 0x8f: // Sapphire Rapids
		return 22
	case intel && family == 6 && model >= 0x55: // Skylake
		return 10
	case vendor == "AuthenticAMD", strings.EqualFold(vendor, "HygonGenuine"):
		return 16
	case zhaoxin && family == 7 && model == 0x5b:
		return 9
	case intel, zhaoxin, strings.HasPrefix(arch, "arm"), arch == "aarch64":
		return 6
	}
	return 0
}

// nvlinkMBs gives the bandwidth of one NVLink for a compute capability.
func nvlinkMBs(sm int) int {
	switch {
	case sm >= 100:
		return 40100
	case sm >= 90:
		return 20600
	case sm == 86:
		return 12000
	case sm >= 60 && sm < 70:
		return 18000
	}
	return 20000
}

// xgmiMBs gives the bandwidth of one xGMI link for an architecture, which RCCL
// spells as 910 or gfx90a, with features after a colon.
func xgmiMBs(gcn string) (mbs int, known bool) {
	gcn, _, _ = strings.Cut(strings.TrimPrefix(strings.ToLower(gcn), "gfx"), ":")
	switch {
	case gcn == "90a", gcn == "910":
		return 36000, true
	case strings.HasPrefix(gcn, "94"), strings.HasPrefix(gcn, "95"):
		return 48000, true
	}
	return 24000, strings.HasPrefix(gcn, "90")
}

// switchedGPU gives the compute capability and the NVLinks of the NVIDIA chips
// that are built into NVSwitch boards, by PCI device id, or zeros.
func switchedGPU(pci *element) (sm, links int) {
	if pci.id("vendor") != vendorNVIDIA {
		return 0, 0
	}
	switch pci.id("device") >> 7 << 7 {
	case 0x1d80:
		return 70, 6
	case 0x2080:
		return 80, 12
	case 0x2300:
		return 90, 18
	case 0x2900, 0x3180:
		return 100, 18
	}
	return 0, 0
}

// graceGPUs are the PCI ids of GH200, GB200 and GB300.
var graceGPUs = []int{0x2342, 0x2348, 0x2941, 0x31c2}

// leadsToC2C reports whether a GPU at or below a PCI element reaches its CPU over C2C.
// The PCI link then carries only commands, and is meant to be one lane.
func leadsToC2C(pci *element) bool {
	return pci.name == "c2c" || pci.id("vendor") == vendorNVIDIA && slices.Contains(graceGPUs, pci.id("device")) ||
		slices.ContainsFunc(pci.children, leadsToC2C)
}

var busIDPattern = regexp.MustCompile(`^([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]$`)

// busID spells a PCI address as sysfs does. nvidia-smi pads the domain to eight
// digits, and lspci leaves it out.
func busID(text string) (id string, ok bool) {
	id = strings.ToLower(text)
	if !busIDPattern.MatchString(id) {
		return id, false
	}
	const size = len("0000:00:00.0")
	for len(id) > size && id[0] == '0' {
		id = id[1:]
	}
	if len(id) < size {
		id = "0000:" + id
	}
	return id, true
}
