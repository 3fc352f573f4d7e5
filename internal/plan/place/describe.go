package place

import (
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"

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
func (p *Placement) Describe(hostID string, registry *transport.Registry) plan.RankInfo {
	name, _ := os.Hostname()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/thread-self/ns/net")
	if len(boot) == 0 {
		boot = []byte(name)
	}
	r := plan.RankInfo{
		Host: hash(name, string(boot), namespace), Machine: uint32(hash(string(boot))), Process: processID,
		Position: uint16(p.Position), LastCPU: uint16(runtime.NumCPU() - 1), CPUs: uint16(runtime.NumCPU()),
	}
	if hostID != "" {
		r.Host = hash(hostID)
	}
	if len(p.CPUs) > 0 {
		r.FirstCPU = uint16(slices.Min(p.CPUs))
		r.LastCPU = uint16(slices.Max(p.CPUs))
		r.CPUs = uint16(len(p.CPUs))
	}
	for _, name := range registry.Names() {
		if name == "shm" {
			r.Shm = true
		} else if !r.Network { // the first is the preferred one
			r.Network = true
			r.NetMBs = plan.NetMBs(registry.Endpoint(name).Devices())
		}
	}
	return r
}
