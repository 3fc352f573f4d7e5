package plan

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/sched"
)

func TestTheSlowestHostsBandwidthReachesTheModel(t *testing.T) {
	ranks := uniform(4, 1)
	ranks[2].NetMBs = 100
	// It sends its 1 GB and receives the sum, at 100 MB/s.
	if got := New(ranks, Options{}).Estimates(sched.AllReduce, 1e9)[0].Time.Seconds(); got < 10 || got > 10.1 {
		t.Errorf("1 GB takes %g s, want 10", got)
	}
}

func TestLoad(t *testing.T) {
	on := func(machine uint32, first, last uint16) RankInfo {
		return RankInfo{Machine: machine, FirstCPU: first, LastCPU: last, CPUs: last - first + 1}
	}
	for want, ranks := range map[load][]RankInfo{
		{2, 4}: {on(0, 0, 3), on(0, 0, 3)},                           // one set counts once
		{2, 2}: {on(0, 0, 0), on(0, 8, 8)},                           // pinned apart
		{2, 5}: {on(0, 0, 3), on(0, 1, 4)},                           // overlapping
		{2, 1}: {on(0, 0, 7), on(1, 0, 0), on(1, 0, 0), on(2, 0, 0)}, // the worst machine
	} {
		if got := heaviestLoad(ranks); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	all := with(cluster(4), cores(2))
	if New(all[:2], Options{}).Oversubscribed() || !New(all[:2], Options{Parent: New(all, Options{})}).Oversubscribed() {
		t.Error("2 ranks on 2 cores must be oversubscribed just when they are half of a parent's")
	}
}

func TestRanksOfACoreAreNeighbours(t *testing.T) {
	p := New(with(cluster(5), cores(2)), Options{})
	if ring, _ := p.ShmGroup(0); !slices.Equal(ring, []int{0, 2, 4, 1, 3}) {
		t.Errorf("the ring is %v", ring)
	}
	if cpu, others := p.PreferredCPU(2, []int{6, 7}); cpu != 6 || !slices.Equal(others, []int{0, 4}) {
		t.Errorf("rank 2 gets CPU %d with %v", cpu, others)
	}
	for want, ranks := range map[int][]RankInfo{
		wait.AnyCPU: with(cluster(2), cores(4)),
		wait.NoCPU:  with(cluster(5), cores(4), func(r *RankInfo) { r.Process = 0 }),
	} {
		if cpu, _ := New(ranks, Options{}).PreferredCPU(0, []int{0, 1, 2, 3}); cpu != want {
			t.Errorf("rank 0 of %d is given CPU %d, want %d", len(ranks), cpu, want)
		}
	}
}

func TestLargeJobsKeepToFewPeers(t *testing.T) {
	for n, want := range map[int]string{mostPeers: "leaders", 64: "doubling"} {
		p := New(with(cluster(n), noShm, cores(2)), Options{})
		if got := p.Choose(sched.Barrier, 0).Algo; got != want {
			t.Errorf("%d ranks on 2 cores meet by %s, want %s", n, got, want)
		}
	}
}

// A chain would pass a lone broadcast from core to core, and wait for its turn on each.
func TestRootedCallsKeepToTheirCores(t *testing.T) {
	for _, test := range []struct {
		ranks, bytes int
		c            sched.Collective
		want         string
	}{
		{4, 8, sched.Broadcast, "leaders"},
		{8, 8, sched.Broadcast, "leaders"},
		{8, 1 << 20, sched.Broadcast, "leaders"},
		{8, 1 << 20, sched.Reduce, "leaders"},
		{5, 1 << 20, sched.Broadcast, "ring"}, // one core would have more to do
		{16, 1 << 20, sched.Broadcast, "ring"},
	} {
		p := New(with(cluster(test.ranks), noShm, cores(2)), Options{})
		if got := p.Choose(test.c, SizeClass(test.bytes)).Algo; got != test.want {
			t.Errorf("%v of %d bytes among %d ranks on 2 cores is by %s, want %s", test.c, test.bytes, test.ranks, got, test.want)
		}
	}
}

// Every job must have a plan for every call, with a sane predicted time.
func TestEveryJobHasAPlan(t *testing.T) {
	if testing.Short() {
		t.Skip("it plans many jobs")
	}
	rng := rand.New(rand.NewPCG(4, 4))
	for _, n := range []int{1, 2, 3, 17, 256, 5000, 131_072} {
		for _, hosts := range []int{1, 3, n} {
			p := New(randomJob(rng, n, max(hosts, n/4096)), Options{Reproducible: rng.IntN(2) == 0})
			for c := range sched.Collective(sched.Collectives) {
				for class := range SizeClasses {
					chosen, estimates := p.Choose(c, class), p.Estimates(c, 1<<class)
					if chosen.Tile <= 0 || chosen.Tile%8 != 0 && chosen.Tile < 1<<class || chosen.Algo != estimates[0].Algo {
						t.Fatalf("%d ranks on %d hosts, %v, class %d: %+v", n, hosts, c, class, chosen)
					}
					if slices.ContainsFunc(estimates, func(e Estimate) bool { return e.Time < max(0, estimates[0].Time) }) {
						t.Fatalf("%d ranks on %d hosts, %v, class %d: %v", n, hosts, c, class, estimates)
					}
				}
			}
		}
	}
}

func TestAlgoBindsOnlyTheCollectivesThatHaveIt(t *testing.T) {
	p := New(cluster(4), Options{Algo: "ring"})
	for c := range sched.Collective(sched.Collectives) {
		has := c != sched.AllToAll && c != sched.Gather && c != sched.Scatter && c != sched.Barrier
		if got := p.Choose(c, 3).Algo; (got == "ring") != has {
			t.Errorf("%v runs by %s", c, got)
		}
	}
}
