package engine

import (
	"encoding/binary"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/ringtree"
	"github.com/weftccl/weft/internal/sched"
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

type cpuSet struct {
	machine           uint32
	first, last, cpus uint16
}

func (f facts) cpuSet() cpuSet { return cpuSet{f.Machine, f.FirstCPU, f.LastCPU, f.CPUs} }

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

// survey is the facts of a whole group, as the planner wants them.
type survey struct {
	sched.Job
	hosts       int
	isolated    int  // a rank that has no network transport, or -1
	sameProcess bool // another rank is in this process

	rivals []int // the ranks that have the same processors as this one, itself included
}

func surveyOf(g *control.Group) survey {
	type machine struct{ ranks, cpus, first, last int }
	s := survey{Job: sched.Job{Seats: make([]ringtree.Seat, g.Size()), NoBoard: map[int]bool{}}, isolated: -1}
	hosts, sets, machines := map[uint64]int{}, map[cpuSet]bool{}, map[uint32]*machine{}
	var netMBs []int // by host
	var inOrder []*machine
	own := factsOf(g, g.Rank())

	for rank := range s.Seats {
		f := factsOf(g, rank)
		host, known := hosts[f.Host]
		if !known {
			host, hosts[f.Host], netMBs = len(hosts), len(hosts), append(netMBs, 0)
		}
		s.Seats[rank] = ringtree.Seat{Host: host, Position: int(f.Position)}
		netMBs[host] = max(netMBs[host], int(f.NetMBs))
		if !f.Shm {
			s.NoBoard[host] = true
		}
		if !f.Network {
			s.isolated = rank
		}
		s.sameProcess = s.sameProcess || rank != g.Rank() && f.Process == own.Process && f.Machine == own.Machine

		if f.cpuSet() == own.cpuSet() {
			s.rivals = append(s.rivals, rank)
		}

		m := machines[f.Machine]
		if m == nil {
			m = &machine{first: int(f.FirstCPU)}
			machines[f.Machine], inOrder = m, append(inOrder, m)
		}
		m.ranks, m.first, m.last = m.ranks+1, min(m.first, int(f.FirstCPU)), max(m.last, int(f.LastCPU))
		if set := f.cpuSet(); !sets[set] {
			sets[set], m.cpus = true, m.cpus+int(f.CPUs)
		}
	}

	s.hosts, s.NetMBs, s.Cores = len(hosts), slices.Min(netMBs), 1
	for _, m := range inOrder {
		// Sets of CPUs may overlap, but not reach past their bounds.
		if cores := max(1, min(m.cpus, m.last-m.first+1)); m.ranks*s.Cores > s.Ranks*cores {
			s.Ranks, s.Cores = m.ranks, cores
		}
	}
	return s
}

// home picks a rank's processor and lists the other ranks that get the same. It
// gives -1 where so many are free that the kernel is best left alone.
func (s survey) home(rank int, cpus []int) (cpu int, mates []int) {
	if len(cpus) < 2 || 2*len(s.rivals) <= len(cpus) || s.sameProcess {
		return -1, nil
	}
	own := slices.Index(s.rivals, rank) % len(cpus)
	for i := own; i < len(s.rivals); i += len(cpus) {
		if s.rivals[i] != rank {
			mates = append(mates, s.rivals[i])
		}
	}
	return cpus[own], mates
}
