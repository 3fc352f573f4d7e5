package sched_test

import (
	"flag"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/plan"
	. "github.com/weftccl/weft/internal/sched"
)

var everything = flag.Bool("everything", false, "also check the quadratic schedules at 1,000 ranks, which takes minutes")

// layout plans for n ranks with so many cores between them. Each is on the host,
// and at the position, that where gives. Host 2 has no shared memory.
func layout(n, cores int, where func(rank int) (host, position int)) *Layout {
	ranks := make([]plan.RankInfo, n)
	for rank := range ranks {
		host, position := where(rank)
		ranks[rank] = plan.RankInfo{Host: uint64(host), Node: uint16(position), LastCPU: uint16(cores - 1), CPUs: uint16(cores), Shm: host != 2}
	}
	return plan.New(ranks, plan.Options{}).Layout
}

func shuffled(rng *rand.Rand, n, hosts int) *Layout {
	return layout(n, 1+rng.IntN(2*n), func(int) (int, int) { return rng.IntN(hosts), rng.IntN(4) })
}

// supported lists what can run on a layout.
func supported(l *Layout) iter.Seq2[*Algorithm, Collective] {
	return func(yield func(*Algorithm, Collective) bool) {
		for c := range Collective(Collectives) {
			for _, a := range Algorithms[c] {
				if l.Supports(a, c) && !yield(a, c) {
					return
				}
			}
		}
	}
}

// prove checks one algorithm at one size, with ranks in place at random.
func prove(t *testing.T, rng *rand.Rand, l *Layout, a *Algorithm, c Collective, bytes, tiles int) {
	t.Helper()
	p := l.Plan(a, c, bytes)
	if c == Barrier {
		tiles = 1
	}
	root := 0
	if c.Rooted() {
		root = rng.IntN(l.Size())
	}
	err := check(l, a, p, root, tiles, func(rank int) (*Schedule, bool) {
		inPlace := rng.IntN(2) == 0 && (rank == root || !c.Rooted())
		s := l.Build(p, rank, root, inPlace)
		if need := s.Scratch * s.Frames * (p.Tile / p.Parts); need > ScratchBytes {
			t.Errorf("%v by %s on %d ranks: rank %d needs %d bytes of scratch", c, a.Name, l.Size(), rank, need)
		}
		return s, inPlace
	})
	if err != nil {
		t.Errorf("%v by %s, %d bytes, %d ranks on %d hosts, root %d, depth %d: %v", c, a.Name, bytes, l.Size(), l.Hosts, root, p.Depth, err)
	}
}

func TestEveryScheduleIsRight(t *testing.T) {
	for n := 1; n <= 64; n++ {
		if testing.Short() && n > 9 {
			break
		}
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			t.Parallel()
			rng := rand.New(rand.NewPCG(1, uint64(n)))
			for _, l := range []*Layout{shuffled(rng, n, 1), shuffled(rng, n, 2+n/4)} {
				for a, c := range supported(l) {
					if n > 12 && a.Medium == Messages && l.OneRegion() {
						continue
					}
					if n > 12 && n%16 != 1 && a.Medium == Hierarchical {
						continue // TestStagesAreRightOnAnyFabric has more of these
					}
					tiles := 2
					if n <= 12 && a.Medium != Hierarchical {
						tiles = l.Region.Stagings + 2 // enough to reuse every frame and staging buffer
					}
					prove(t, rng, l, a, c, 1<<30, tiles)
					if l.Plan(a, c, 8).Inline || a.Medium == Hierarchical || n <= 12 {
						prove(t, rng, l, a, c, 8, 1)
					}
				}
				if l.OneRegion() {
					prove(t, rng, l, Mapped, AllReduce, 1<<30, 2)
				}
				if l.OneRegion() && n <= 16 {
					for c := range Barrier {
						for _, a := range GPUAlgorithms(c) {
							prove(t, rng, l.OnGPUs(), a, c, 1<<30, 4)
						}
					}
				}
			}
		})
	}
}

func TestSchedulesAreRightForThousandsOfRanks(t *testing.T) {
	if testing.Short() {
		t.Skip("slow")
	}
	for _, size := range []struct{ ranks, perHost int }{{1000, 1}, {2049, 16}, {4096, 64}} {
		t.Run(fmt.Sprint(size.ranks), func(t *testing.T) {
			t.Parallel()
			rng := rand.New(rand.NewPCG(2, uint64(size.ranks)))
			l := layout(size.ranks, 1, func(rank int) (int, int) { return 3 + rank/size.perHost, 0 })
			for a, c := range supported(l) {
				// Where every rank handles n blocks, the checker's work is quadratic:
				// those algorithms are checked at one size, when asked for.
				dstSegments, srcSegments := c.Segments(size.ranks)
				quadratic := l.Plan(a, c, 1<<30).Parts*size.ranks > 200_000 || dstSegments+srcSegments > 2 && !c.Rooted()
				if !quadratic || *everything && size.ranks == 1000 {
					prove(t, rng, l, a, c, 1<<30, 1)
				}
			}
		})
	}
}

// A checker that passes everything proves nothing.
func TestCheckerFindsPlantedFlaws(t *testing.T) {
	drop := func(action Action) func([]Step) []Step {
		return func(steps []Step) []Step {
			return slices.DeleteFunc(steps, func(s Step) bool { return s.Action == action })
		}
	}
	editCombine := func(edit func(from []Ref)) func([]Step) []Step {
		return func(steps []Step) []Step {
			edit(steps[slices.IndexFunc(steps, func(s Step) bool { return s.Action == Combine })].From)
			return steps
		}
	}
	firstExchangeAlone := func(steps []Step) []Step { return steps[:3] }
	l := layout(4, 4, func(int) (int, int) { return 0, 0 })
	for _, test := range []struct {
		c          Collective
		algo, want string
		spoil      func([]Step) []Step
	}{
		{AllReduce, "ring", "deadlock", drop(Send)},
		{AllReduce, "ring", "before it holds anything", drop(Await)},
		{AllReduce, "ring", "gives weight", editCombine(func(from []Ref) { from[0].Weight++ })},
		{AllReduce, "ring", "wrong data", editCombine(func(from []Ref) { from[0] = from[1] })},
		{AllReduce, "doubling", "different bits", editCombine(slices.Reverse[[]Ref])},
		{AllReduce, "shared", "rank order", editCombine(slices.Reverse[[]Ref])},
		{AllReduce, "shared", "race", drop(Wait)},
		{AllReduce, "shared-split", "deadlock", drop(Post)},
		{Barrier, "doubling", "without having heard", firstExchangeAlone},
	} {
		a := Algorithms[test.c][slices.IndexFunc(Algorithms[test.c], func(a *Algorithm) bool { return a.Name == test.algo })]
		p := l.Plan(a, test.c, 1<<20)
		err := check(l, a, p, 0, 1, func(rank int) (*Schedule, bool) {
			s := l.Build(p, rank, 0, false)
			if rank == 3 || test.c == Barrier {
				s.Steps = test.spoil(s.Steps)
			}
			return s, false
		})
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("a spoilt %s gave %v, want %q", test.algo, err, test.want)
		}
	}
}
