package plan

import (
	"slices"

	"github.com/weftccl/weft/internal/host/wait"
)

// byCore gives ranks to cores round-robin, and returns the ranks of each core.
func byCore(ranks []int, cores int) [][]int {
	groups := make([][]int, min(cores, len(ranks)))
	for i, rank := range ranks {
		groups[i%cores] = append(groups[i%cores], rank)
	}
	return groups
}

// cpuSet identifies a rank's affinity.
type cpuSet struct {
	machine           uint32
	first, last, size uint16
}

func (r RankInfo) cpuSet() cpuSet { return cpuSet{r.Machine, r.FirstCPU, r.LastCPU, r.CPUs} }

// load is the ranks of one machine and the cores that they may use.
type load struct{ ranks, cores int }

func (l load) oversubscribed() bool { return l.ranks > l.cores }

// heaviestLoad finds the machine with the most ranks for each core, or the
// first such.
func heaviestLoad(ranks []RankInfo) load {
	type machine struct{ ranks, cpus, first, last int }
	machines := map[uint32]*machine{}
	counted := map[cpuSet]bool{}
	var inOrder []*machine
	for _, r := range ranks {
		m := machines[r.Machine]
		if m == nil {
			m = &machine{first: int(r.FirstCPU)}
			machines[r.Machine] = m
			inOrder = append(inOrder, m)
		}
		m.ranks++
		m.first = min(m.first, int(r.FirstCPU))
		m.last = max(m.last, int(r.LastCPU))
		if set := r.cpuSet(); !counted[set] {
			counted[set] = true
			m.cpus += int(r.CPUs)
		}
	}
	heaviest := load{cores: 1}
	for _, m := range inOrder {
		// Sets of CPUs may overlap, but not reach past their bounds.
		cores := max(1, min(m.cpus, m.last-m.first+1))
		if m.ranks*heaviest.cores > heaviest.ranks*cores {
			heaviest = load{m.ranks, cores}
		}
	}
	return heaviest
}

// Oversubscribed reports whether ranks outnumber cores on any machine.
func (p *Planner) Oversubscribed() bool { return p.load.oversubscribed() }

// SharesProcess reports whether another rank runs in rank's process.
func (p *Planner) SharesProcess(rank int) bool {
	own := p.ranks[rank]
	for other, r := range p.ranks {
		if other != rank && r.Process == own.Process && r.Machine == own.Machine {
			return true
		}
	}
	return false
}

// PreferredCPU picks one of cpus, which is rank's affinity, and lists the other
// ranks that get the same. Where half or more are free it leaves the choice to the
// kernel, and it picks none for ranks that share their process's threads.
func (p *Planner) PreferredCPU(rank int, cpus []int) (cpu int, sameCore []int) {
	var sameSet []int
	for other, r := range p.ranks {
		if r.cpuSet() == p.ranks[rank].cpuSet() {
			sameSet = append(sameSet, other)
		}
	}
	switch {
	case len(cpus) < 2 || p.SharesProcess(rank):
		return wait.NoCPU, nil
	case 2*len(sameSet) <= len(cpus):
		return wait.AnyCPU, nil
	}
	groups := byCore(sameSet, len(cpus))
	core := slices.IndexFunc(groups, func(group []int) bool { return slices.Contains(group, rank) })
	return cpus[core], slices.DeleteFunc(groups[core], func(other int) bool { return other == rank })
}
