package place

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/host/bootid"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

// processID cannot come from math/rand: ranks that load the C library after a fork all get one seed.
var processID = uint32(hash(rand.Text()))

func hash(parts ...string) uint64 {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return binary.LittleEndian.Uint64(sum[:])
}

// Describe returns what this rank tells the others. Without a host id, a host is
// one network namespace of one running kernel.
func (p *Placement) Describe(hostID string, registry *transport.Registry) plan.Intro {
	name, _ := os.Hostname()
	boot := cmp.Or(bootid.Read(), name)
	namespace, _ := os.Readlink("/proc/thread-self/ns/net")
	r := plan.RankInfo{
		Host: hash(name, boot, namespace), Machine: uint32(hash(boot)), Process: processID,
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
		if name == shmem.Transport {
			r.Shm = true
		} else if !r.Network || allDown(devices) { // the first is the preferred one
			r.Network = true
			r.Hardware.Transport = name
			devices = registry.Endpoint(name).Devices()
		}
	}
	p.describeHost(&r, devices)
	return plan.Intro{RankInfo: r, HardwareID: r.Hardware.ID(), Location: p.location}
}

// allDown is so for a transport that stays open in case a port comes up.
func allDown(devices []transport.Device) bool {
	return len(devices) > 0 && !slices.ContainsFunc(devices, func(d transport.Device) bool { return d.Used })
}

// describeHost fills in r.Hardware, and pins r if this rank is pinned.
func (p *Placement) describeHost(r *plan.RankInfo, devices []transport.Device) {
	devices = slices.DeleteFunc(slices.Clone(devices), func(d transport.Device) bool { return !d.Used })
	devices = devices[:min(len(devices), plan.MaxPorts)]
	h := r.Hardware
	h.Graph, h.Ports = p.locate(devices)
	h.RDMA = slices.ContainsFunc(devices, func(d transport.Device) bool { return d.Port > 0 })
	if nodes := p.nodesIn(h.Graph); p.pinned && len(nodes) > 0 {
		h.Pin(r, nodes)
		return
	}
	r.LocalRank = LocalRank(os.Getenv)
	h.GPUs = AllGPUs(h.Graph)
	if visible, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		h.GPUs = visibleGPUs(h.Graph, visible, os.DirFS("/"))
	}
}
