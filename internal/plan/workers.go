package plan

import "slices"

const (
	// mostWorkers fill 100 Gbit/s while they encrypt, at workerMBs each.
	mostWorkers = 8
	workerMBs   = 1600

	// unratedWorkers is for a link whose ports give no speed that can be trusted.
	unratedWorkers = 4
)

// workers is how many threads each rank can have beside its own, if the machine's
// ranks have so many cores in all. A single one would only take the rank's own work.
func (l load) workers(cores int) int {
	if spare := cores/l.ranks - 1; spare >= 2 {
		return min(spare, mostWorkers)
	}
	return 0
}

// Workers returns how many threads should share the long messages between two ranks, on a
// channel or on sched.NoChannel. quota is the CPU quota of rank's cgroup, in cores, which
// the ranks of a machine are taken to share. Unlike the rest of a plan, ranks may differ in it.
func (p *Planner) Workers(rank, peer, channel int, quota float64) int {
	workers := p.load.workers(int(min(float64(p.load.cores), quota)))
	workers = min(workers, int(p.ranks[rank].CPUs)-1)
	switch ports := p.Ports(rank, peer, channel); {
	case p.SameHost(rank, peer):
	case len(ports) == 0 || slices.ContainsFunc(ports, func(port Port) bool { return !port.trusted() }):
		workers = min(workers, unratedWorkers)
	default:
		workers = min(workers, int((totalMBs(ports)+workerMBs-1)/workerMBs))
	}
	if workers < 2 {
		return 0
	}
	return workers
}
