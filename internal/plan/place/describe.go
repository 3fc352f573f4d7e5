package place

import (
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

var processID = rand.Uint32()

func hash(parts ...string) uint64 {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return binary.LittleEndian.Uint64(sum[:])
}

// Describe returns what this rank tells the others. Without a host id, a host is
// one network namespace of one running kernel.
func (p *Placement) Describe(hostID string, registry *transport.Registry) plan.Intro {
	name, _ := os.Hostname()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/thread-self/ns/net")
	if len(boot) == 0 {
		boot = []byte(name)
	}
	r := plan.RankInfo{
		Host: hash(name, string(boot), namespace), Machine: uint32(hash(string(boot))), Process: processID,
		LastCPU: uint16(runtime.NumCPU() - 1), CPUs: uint16(runtime.NumCPU()),
	}
	if hostID != "" {
		r.Host = hash(hostID)
	}
	if len(p.CPUs) > 0 {
		r.FirstCPU = uint16(slices.Min(p.CPUs))
		r.LastCPU = uint16(slices.Max(p.CPUs))
		r.CPUs = uint16(len(p.CPUs))
	}
	r.Hardware = new(plan.Hardware)
	var devices []transport.Device
	for _, name := range registry.Names() {
		if name == "shm" {
			r.Shm = true
		} else if !r.Network || allDown(devices) { // the first is the preferred one
			r.Network = true
			r.Hardware.Transport = name
			devices = registry.Endpoint(name).Devices()
		}
	}
	p.describeHost(&r, devices, os.Getenv("CUDA_VISIBLE_DEVICES"))
	return plan.Intro{RankInfo: r, HardwareID: r.Hardware.ID(), Location: p.location}
}

// allDown is so for a transport that stays open in case a port comes up.
func allDown(devices []transport.Device) bool {
	return len(devices) > 0 && !slices.ContainsFunc(devices, func(d transport.Device) bool { return d.Used })
}

// describeHost fills in r.Hardware, and pins r if this rank is pinned.
func (p *Placement) describeHost(r *plan.RankInfo, devices []transport.Device, visible string) {
	devices = slices.DeleteFunc(slices.Clone(devices), func(d transport.Device) bool { return !d.Used })
	devices = devices[:min(len(devices), plan.MaxPorts)]
	h := r.Hardware
	h.Graph, h.Ports = p.locate(devices)
	h.RDMA = slices.ContainsFunc(devices, func(d transport.Device) bool { return d.Port > 0 })
	if nodes := p.nodesIn(h.Graph); p.pinned && len(nodes) > 0 {
		h.Pin(r, nodes)
	} else {
		h.GPUs = VisibleGPUs(h.Graph, visible)
	}
}

// VisibleGPUs reads a value of CUDA_VISIBLE_DEVICES, and returns indexes into
// g.Of(graph.GPU). Like CUDA, it stops at an entry that names no GPU. If that leaves
// none, as with UUIDs, it returns all.
func VisibleGPUs(g *graph.Graph, visible string) (gpus []int) {
	all := g.Of(graph.GPU)
	for entry := range strings.SplitSeq(visible, ",") {
		index, err := strconv.Atoi(strings.TrimSpace(entry))
		gpu := slices.IndexFunc(all, func(node int) bool { return g.Nodes[node].Index == index })
		if err != nil || gpu < 0 || slices.Contains(gpus, gpu) {
			break
		}
		gpus = append(gpus, gpu)
	}
	if len(gpus) == 0 {
		for gpu := range all {
			gpus = append(gpus, gpu)
		}
	}
	return gpus
}

// SlurmLocation returns the switches above this host, from Slurm's variables.
func SlurmLocation(getenv func(string) string) string {
	parts := strings.Split(getenv("SLURM_TOPOLOGY_ADDR"), ".")
	switches := len(parts) - 1
	// The rest is the node's name, which may hold dots itself.
	if pattern := getenv("SLURM_TOPOLOGY_ADDR_PATTERN"); pattern != "" {
		switches = min(switches, strings.Count(pattern, "."))
	}
	return strings.Join(parts[:switches], ".")
}
