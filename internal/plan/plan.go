// Package plan decides how a job runs each call.
package plan

import (
	_ "embed"
	"slices"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/internal/sched/ringtree"
)

// Digest identifies this build's plans, schedules and region sizes.
//
//go:embed digest.txt
var Digest string

// Options are the same on every rank.
type Options struct {
	Algo         string
	Reproducible bool
	Parent       *Planner
}

// Planner plans the calls of one communicator.
type Planner struct {
	*sched.Layout
	ranks []RankInfo
	load  load
	hosts int
}

// SizeClasses is the number of classes.
const SizeClasses = sched.SizeClasses

// SizeClass groups sizes by powers of two.
func SizeClass(bytes int) int { return sched.SizeClass(bytes) }

// New plans for the given ranks.
func New(ranks []RankInfo, o Options) *Planner {
	p := &Planner{ranks: ranks, load: heaviestLoad(ranks)}
	if o.Parent != nil {
		p.load = o.Parent.load
	}
	job := sched.Job{NoShm: map[int]bool{}, Algo: o.Algo, Reproducible: o.Reproducible, Ranks: p.load.ranks, Cores: p.load.cores}
	hosts := map[uint64]int{}
	var netMBs []int
	for _, r := range ranks {
		host, known := hosts[r.Host]
		if !known {
			host, hosts[r.Host], netMBs = len(hosts), len(hosts), append(netMBs, 0)
		}
		job.Seats = append(job.Seats, ringtree.Seat{Host: host, Position: int(r.Position)})
		netMBs[host] = max(netMBs[host], int(r.NetMBs))
		job.NoShm[host] = job.NoShm[host] || !r.Shm
	}
	job.NetMBs = slices.Min(netMBs)
	p.Layout, p.hosts = sched.NewLayout(job), len(hosts)
	return p
}

// Hosts counts the job's hosts.
func (p *Planner) Hosts() int { return p.hosts }

// SameHost reports whether two ranks are on one host.
func (p *Planner) SameHost(a, b int) bool { return p.ranks[a].Host == p.ranks[b].Host }

// WithoutNetwork returns a rank that has no transport but shared memory, or -1.
func (p *Planner) WithoutNetwork() int {
	return slices.IndexFunc(p.ranks, func(r RankInfo) bool { return !r.Network })
}

// Geometry sizes the shared region of rank's shm group.
func (p *Planner) Geometry(rank int) hostshm.Geometry {
	group, _ := p.ShmGroup(rank)
	r := p.Room()
	return hostshm.Geometry{Ranks: len(group), Slots: r.Slots, SlotBytes: r.SlotBytes, Stagings: r.Stagings, LockstepStagings: r.LockstepStagings, StagingBytes: r.StagingBytes}
}
