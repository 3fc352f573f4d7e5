package plan

import (
	"math"
	"testing"

	"github.com/weftccl/weft/internal/sched"
)

func TestWorkers(t *testing.T) {
	nic := func(port Port) func(*RankInfo) {
		h := &Hardware{Ports: []Port{port}}
		return func(r *RankInfo) { r.Hardware = h }
	}
	rated := func(mbs uint32) func(*RankInfo) { return nic(Port{Name: "eth0", MBs: mbs, Placed: true}) }
	none := math.Inf(1)
	for name, tc := range map[string]struct {
		ranks []RankInfo
		quota float64
		want  int
	}{
		"loopback on 16 cores":     {with(cluster(2), noShm, cores(16)), none, 7},
		"one spare core":           {with(cluster(8), noShm, cores(16)), none, 0},
		"a quota of 8 cores":       {with(cluster(2), noShm), 8, 3},
		"a quota of half a core":   {with(cluster(2), noShm), 0.5, 0},
		"10 Gbit/s":                {with(uniform(2, 1), rated(1250)), none, 0},
		"25 Gbit/s":                {with(uniform(2, 1), rated(3125)), none, 2},
		"400 Gbit/s":               {with(uniform(2, 1), rated(50_000)), none, mostWorkers},
		"400 Gbit/s, 4 cores each": {with(uniform(2, 8), rated(50_000), cores(32)), none, 3},
		"a virtual interface":      {with(uniform(2, 1), nic(Port{Name: "eth0", MBs: 1250})), none, unratedWorkers},
	} {
		p := New(tc.ranks, Options{})
		if got := p.Workers(0, len(tc.ranks)-1, sched.NoChannel, p.SpareCores(0, tc.quota)); got != tc.want {
			t.Errorf("%s: %d workers, want %d", name, got, tc.want)
		}
	}
}

func TestARegionHasABlockForEachSpareCore(t *testing.T) {
	for cpus, tile := range map[uint16]int{2: 256 << 10, 4: 512 << 10, 16: sched.TilesInRegion, 64: sched.TilesInRegion} {
		p := New(with(cluster(2), cores(cpus)), Options{})
		if got := p.Choose(sched.AllReduce, SizeClass(128<<20)).Tile; got != tile {
			t.Errorf("on %d cores a tile has %d bytes, want %d", cpus, got, tile)
		}
		if got := p.Choose(sched.AllReduce, SizeClass(1<<20)).Tile; got > 512<<10 {
			t.Errorf("on %d cores a call of 1 MiB is one tile, of %d bytes", cpus, got)
		}
	}
}

func TestLoopbackIsPipelinedOnlyForWorkers(t *testing.T) {
	for cpus, pipelined := range map[uint16]bool{2: false, 16: true} {
		p := New(with(cluster(2), noShm, cores(cpus)), Options{})
		if depth := p.Choose(sched.AllReduce, SizeClass(128<<20)).Depth; depth > 1 != pipelined {
			t.Errorf("on %d cores the depth is %d", cpus, depth)
		}
	}
}
