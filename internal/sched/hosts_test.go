package sched_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/plan"
	. "github.com/weftccl/weft/internal/sched"
)

var fabrics = flag.Int("fabrics", 16, "how many random fabrics to check")

// fabric is a random job of up to 9 hosts in sites and racks. Some hosts are slow, some have
// no region, and the channels have unequal shares and any owners.
func fabric(rng *rand.Rand) *Layout {
	hosts, most := 2+rng.IntN(8), 1+rng.IntN(4)
	var ranks []plan.RankInfo
	f := plan.Fabric{Hosts: map[uint64]plan.FabricHost{}}
	sites, racks := 1+rng.IntN(2), 1+rng.IntN(3)
	for host := range uint64(hosts) {
		info := plan.RankInfo{Host: host, LastCPU: 63, CPUs: 64, Shm: rng.IntN(8) > 0}
		ranks = append(ranks, slices.Repeat([]plan.RankInfo{info}, 1+rng.IntN(most))...)
		f.Hosts[host] = plan.FabricHost{
			Location: fmt.Sprintf("%d.%d", rng.IntN(sites), rng.IntN(racks)),
			Rate:     plan.Rate{MBs: []uint32{100, 1000, 1000, 1000}[rng.IntN(4)]},
		}
	}
	if rng.IntN(2) == 0 {
		rng.Shuffle(len(ranks), func(i, j int) { ranks[i], ranks[j] = ranks[j], ranks[i] })
	}
	l := plan.New(ranks, plan.Options{Fabric: f}).Layout
	t := l.Topology
	t.Shares = t.Shares[:min(len(t.Shares), 3)]
	for channel := range t.Shares {
		t.Shares[channel] = 1 + rng.IntN(2)
		for _, h := range t.Hosts {
			h.Owners[channel].Local = rng.IntN(len(h.Ranks))
		}
	}
	return NewLayout(t, l.Machines, l.Region)
}

func TestStagesAreRightOnAnyFabric(t *testing.T) {
	for seed := range uint64(*fabrics) {
		rng := rand.New(rand.NewPCG(6, seed))
		l := fabric(rng)
		for a, c := range supported(l) {
			if a.Medium != Hierarchical {
				continue
			}
			tiles := 2
			if seed%8 == 0 {
				tiles = l.Region.Stagings + 2
			}
			prove(t, rng, l, a, c, 1<<(24+rng.IntN(7)), tiles)
			prove(t, rng, l, a, c, 1<<rng.IntN(19), 1)
		}
		if t.Failed() {
			t.Fatalf("seed %d: %+v", seed, l.Topology)
		}
	}
}
