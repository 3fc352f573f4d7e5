package plan

import "slices"

const (
	// mostWorkers fill 100 Gbit/s while they encrypt, at workerMBs each.
	mostWorkers = 8
	workerMBs   = 1600

	// unratedWorkers is for a link whose ports give no speed that can be trusted.
	unratedWorkers = 4
)

// spare is how many cores each rank has for workers, if the machine's ranks have so many in all.
func (l load) spare(cores int) int { return min(max(cores/l.ranks-1, 0), mostWorkers) }

// SpareCores returns how many cores a rank has for workers. quota is the CPU quota of its cgroup, in
// cores, which the ranks of a machine are taken to share. Unlike the rest of a plan, ranks may differ in it.
func (p *Planner) SpareCores(rank int, quota float64) int {
	return min(p.load.spare(int(min(float64(p.load.cores), quota))), max(int(p.ranks[rank].CPUs)-1, 0))
}

// Workers returns how many of a rank's spare cores should carry its long messages to a peer, on a
// channel or on sched.NoChannel.
func (p *Planner) Workers(rank, peer, channel, spare int) int {
	workers := spare
	switch ports := p.Ports(rank, peer, channel); {
	case p.SameHost(rank, peer):
	case len(ports) == 0 || slices.ContainsFunc(ports, func(port Port) bool { return !port.trusted() }):
		workers = min(workers, unratedWorkers)
	default:
		workers = min(workers, int((totalMBs(ports)+workerMBs-1)/workerMBs))
	}
	if workers < 2 { // a single one would only take the rank's own work
		return 0
	}
	return workers
}
