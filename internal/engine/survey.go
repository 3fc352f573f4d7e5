package engine

import (
	"slices"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/internal/sched/ringtree"
)

type cpuSet struct {
	machine           uint32
	first, last, cpus uint16
}

func (f facts) cpuSet() cpuSet { return cpuSet{f.Machine, f.FirstCPU, f.LastCPU, f.CPUs} }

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
	s := survey{Job: sched.Job{Seats: make([]ringtree.Seat, g.Size()), NoShm: map[int]bool{}}, isolated: -1}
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
			s.NoShm[host] = true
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
