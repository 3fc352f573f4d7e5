package sched

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestChoices(t *testing.T) {
	sockets := func(job Job) Job {
		job.NoShm = map[int]bool{0: true}
		return job
	}
	crowded := func(job Job) Job {
		job.Ranks, job.Cores = len(job.Seats), 2
		return job
	}
	cluster := func(hosts, each int) Job {
		return onHosts(hosts*each, func(rank int) int { return rank / each })
	}
	for _, test := range []struct {
		name  string
		job   Job
		bytes int
		want  []string
	}{
		{"one rank", oneHost(1), 1 << 20, []string{"copy"}},
		{"a small call takes one exchange", oneHost(8), 8, []string{"shared"}},
		{"a large one touches the least memory", oneHost(8), 16 << 20, []string{"shared-ring"}},
		{"sockets, small", sockets(oneHost(8)), 8, []string{"doubling"}},
		{"sockets, large", sockets(oneHost(8)), 16 << 20, []string{"ring"}},
		{"few cores want few messages", crowded(sockets(oneHost(8))), 8, []string{"leaders"}},
		{"but not a connection to every rank", crowded(sockets(oneHost(64))), 8, []string{"doubling", "tree"}},
		{"small calls cross hosts in log n hops", cluster(4, 2), 1 << 10, []string{"host-doubling", "host-tree"}},
		{"also at scale", cluster(16384, 8), 64 << 10, []string{"host-doubling", "host-tree", "host-halving"}},
		{"large calls cross once for each host", cluster(4, 2), 64 << 20, []string{"host-ring", "host-halving"}},
	} {
		if got := NewLayout(test.job).Choose(AllReduce, SizeClass(test.bytes)).Algo; !slices.Contains(test.want, got) {
			t.Errorf("%s: chose %s, want one of %v", test.name, got, test.want)
		}
	}
}

func TestCrowdedRanksSpreadARootsWork(t *testing.T) {
	job := oneHost(8)
	job.NoShm = map[int]bool{0: true}
	for cores, want := range map[int]string{2: "ring", 8: "tree"} {
		job.Ranks, job.Cores = 8, cores
		if got := NewLayout(job).Choose(Broadcast, SizeClass(8)).Algo; got != want {
			t.Errorf("on %d cores a small broadcast takes %s, want %s", cores, got, want)
		}
	}
}

func TestACrowdedBoardSeatsRanksByCore(t *testing.T) {
	job := oneHost(5)
	for cores, want := range map[int][]int{2: {0, 2, 4, 1, 3}, 5: {0, 1, 2, 3, 4}} {
		job.Ranks, job.Cores = 5, cores
		if got, _ := NewLayout(job).ShmGroup(0); !slices.Equal(got, want) {
			t.Errorf("on %d cores the seats hold %v, want %v", cores, got, want)
		}
	}
}

// Every job must have a plan for every call, with a sane predicted time.
func TestEveryJobHasAPlan(t *testing.T) {
	rng := rand.New(rand.NewPCG(4, 4))
	for _, n := range []int{1, 2, 3, 17, 256, 5000, 131_072} {
		for _, hosts := range []int{1, 3, n} {
			job := shuffled(rng, n, max(hosts, n/4096))
			job.Reproducible, job.NetMBs = rng.IntN(2) == 0, rng.IntN(50_000)
			job.Ranks, job.Cores = rng.IntN(300), 1+rng.IntN(64)
			l := NewLayout(job)
			for c := range Collective(Collectives) {
				for class := range SizeClasses {
					p, estimates := l.Choose(c, class), l.Estimates(c, 1<<class)
					if p.Tile <= 0 || p.Tile%8 != 0 && p.Tile < 1<<class || p.Algo != estimates[0].Algo {
						t.Fatalf("%d ranks on %d hosts, %v, class %d: %+v", n, hosts, c, class, p)
					}
					for _, e := range estimates {
						if e.Time < estimates[0].Time || e.Time < 0 {
							t.Fatalf("%d ranks on %d hosts, %v, class %d: %v", n, hosts, c, class, estimates)
						}
					}
				}
			}
		}
	}
}

func TestAlgoBindsOnlyTheCollectivesThatHaveIt(t *testing.T) {
	job := oneHost(4)
	job.Algo = "ring"
	l := NewLayout(job)
	for c := range Collective(Collectives) {
		has := c != AllToAll && c != Gather && c != Scatter && c != Barrier
		if got := l.Choose(c, 3).Algo; (got == "ring") != has {
			t.Errorf("%v runs by %s", c, got)
		}
	}
}
