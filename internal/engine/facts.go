package engine

import (
	"encoding/binary"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/transport"
)

// facts is what a rank tells all the others at start-up.
type facts struct {
	Host    uint64 // ranks of one host try to share memory
	Machine uint32 // ranks of one machine compete for its cores
	Process uint32
	NetMBs  uint32

	Position                uint16
	FirstCPU, LastCPU, CPUs uint16

	Shm, Network bool // it has such a transport
}

const sharedMemory = "shm"

var processID = rand.Uint32()

func digest(parts ...string) uint64 {
	h := fnv.New64a()
	for _, part := range parts {
		h.Write(append([]byte(part), 0))
	}
	return stir(h.Sum64())
}

// ownFacts describes this rank. Without a host id, a host is one network
// namespace of one running kernel.
func ownFacts(cfg *Config, registry *transport.Registry) facts {
	name, _ := os.Hostname()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	network, _ := os.Readlink("/proc/thread-self/ns/net")
	if len(boot) == 0 {
		boot = []byte(name)
	}
	f := facts{
		Host: digest(name, string(boot), network), Machine: uint32(digest(string(boot))), Process: processID,
		Position: uint16(cfg.Placement.Position), LastCPU: uint16(runtime.NumCPU() - 1), CPUs: uint16(runtime.NumCPU()),
	}
	if cfg.HostID != "" {
		f.Host = digest(cfg.HostID)
	}
	if cpus := cfg.Placement.CPUs; len(cpus) > 0 {
		f.FirstCPU, f.LastCPU, f.CPUs = uint16(slices.Min(cpus)), uint16(slices.Max(cpus)), uint16(len(cpus))
	}
	for _, name := range registry.Names() {
		if name == sharedMemory {
			f.Shm = true
		} else if !f.Network {
			f.Network = true
			for _, d := range registry.Endpoint(name).Devices() {
				if d.Used {
					f.NetMBs += uint32(1000 * d.PathGBs)
				}
			}
		}
	}
	return f
}

// factsBytes is the length of the encoding, which every rank keeps for every other.
const factsBytes = 30

func (f facts) encode() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, f) // a fixed-size struct always encodes
	return b
}

// factsOf decodes a rank's facts, without reflection, since start-up does it for
// every rank. Garbled ones give a rank that shares nothing.
func factsOf(g *control.Group, rank int) facts { return decodeFacts(g.Facts(rank)) }

func decodeFacts(b []byte) facts {
	if len(b) != factsBytes {
		return facts{}
	}
	le := binary.LittleEndian
	return facts{
		Host: le.Uint64(b), Machine: le.Uint32(b[8:]), Process: le.Uint32(b[12:]), NetMBs: le.Uint32(b[16:]),
		Position: le.Uint16(b[20:]), FirstCPU: le.Uint16(b[22:]), LastCPU: le.Uint16(b[24:]), CPUs: le.Uint16(b[26:]),
		Shm: b[28] != 0, Network: b[29] != 0,
	}
}

func (c *Comm) facts(rank int) facts { return factsOf(c.group, rank) }
