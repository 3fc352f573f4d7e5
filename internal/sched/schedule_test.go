package sched

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/sched/ringtree"
)

var everything = flag.Bool("everything", false, "also check the quadratic schedules at 1,000 ranks, which takes minutes")

// onHosts seats n ranks on the hosts that host picks.
func onHosts(n int, host func(rank int) int) Job {
	job := Job{Seats: make([]ringtree.Seat, n)}
	for rank := range job.Seats {
		job.Seats[rank].Host = host(rank)
	}
	return job
}

func oneHost(n int) Job { return onHosts(n, func(int) int { return 0 }) }

// shuffled seats n ranks at random on up to the given hosts, one without a board.
func shuffled(rng *rand.Rand, n, hosts int) Job {
	job := onHosts(n, func(int) int { return rng.IntN(hosts) })
	for rank := range job.Seats {
		job.Seats[rank].Position = rng.IntN(4)
	}
	job.NoShm, job.Ranks, job.Cores = map[int]bool{2: true}, n, 1+rng.IntN(2*n)
	return job
}

// prove checks one algorithm at one size, with ranks in place at random.
func prove(t *testing.T, rng *rand.Rand, l *Layout, a *algorithm, bytes, tiles int) {
	t.Helper()
	p, root := l.plan(a, bytes), 0
	if a.collective == Barrier {
		tiles = 1
	}
	if a.collective.Rooted() {
		root = rng.IntN(l.n)
	}
	err := check(l, p, root, tiles, a.ordered, func(rank int) (*Schedule, bool) {
		inPlace := rng.IntN(2) == 0 && (rank == root || !a.collective.Rooted())
		s := l.Build(p, rank, root, inPlace)
		if need := s.Scratch * s.Frames * (p.Tile / p.Parts); need > ScratchBytes {
			t.Errorf("%v by %s on %d ranks: rank %d needs %d bytes of scratch", a.collective, a.name, l.n, rank, need)
		}
		return s, inPlace
	})
	if err != nil {
		t.Errorf("%v by %s, %d bytes, %d ranks on %d islands, root %d, depth %d: %v", a.collective, a.name, bytes, l.n, l.islands(), root, p.Depth, err)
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
			local := shuffled(rng, n, 1)
			layouts := []*Layout{NewLayout(local), NewLayout(shuffled(rng, n, 2+n/4))}
			for _, l := range layouts {
				for i := range algorithms {
					a := &algorithms[i]
					if !l.admits(a) || n > 12 && a.medium == messages && l.OneRegion() {
						continue
					}
					tiles := 2
					if n <= 12 {
						tiles = l.Room().Stagings + 2 // enough to reuse every frame and bank
					}
					prove(t, rng, l, a, 1<<30, tiles)
					if l.plan(a, 8).Inline || n <= 12 {
						prove(t, rng, l, a, 8, 1)
					}
				}
			}
			if layouts[0].OneRegion() {
				prove(t, rng, layouts[0], &mapped, 1<<30, 2)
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
			l := NewLayout(onHosts(size.ranks, func(rank int) int { return rank / size.perHost }))
			for i := range algorithms {
				a := &algorithms[i]
				// Where every rank handles n blocks, the checker's work is quadratic:
				// those algorithms are checked at one size, when asked for.
				dstSegments, srcSegments := a.collective.Segments(l.n)
				quadratic := a.medium == messages && l.plan(a, 1<<30).Parts > 2 || dstSegments+srcSegments > 2 && !a.collective.Rooted()
				if l.admits(a) && (!quadratic || *everything && l.n == 1000) {
					prove(t, rng, l, a, 1<<30, 1)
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
	for _, test := range []struct {
		algo, want string
		spoil      func([]Step) []Step
	}{
		{"ring", "deadlock", drop(Send)},
		{"ring", "before it holds anything", drop(Await)},
		{"ring", "gives weight", editCombine(func(from []Ref) { from[0].Weight++ })},
		{"ring", "wrong data", editCombine(func(from []Ref) { from[0] = from[1] })},
		{"doubling", "different bits", editCombine(slices.Reverse[[]Ref])},
		{"shared", "rank order", editCombine(slices.Reverse[[]Ref])},
		{"shared", "race", drop(Wait)},
		{"shared-split", "deadlock", drop(Post)},
	} {
		job := oneHost(4)
		job.Algo = test.algo
		l := NewLayout(job)
		p := l.Choose(AllReduce, 20)
		err := check(l, p, 0, 1, test.algo == "shared", func(rank int) (*Schedule, bool) {
			s := l.Build(p, rank, 0, false)
			if rank == 3 {
				s.Steps = test.spoil(s.Steps)
			}
			return s, false
		})
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("a spoilt %s gave %v, want %q", test.algo, err, test.want)
		}
	}
}

func TestCheckerFindsABarrierThatLetsRanksThrough(t *testing.T) {
	job := oneHost(4)
	job.Algo = "doubling"
	l := NewLayout(job)
	p := l.Choose(Barrier, 0)
	err := check(l, p, 0, 1, false, func(rank int) (*Schedule, bool) {
		s := l.Build(p, rank, 0, false)
		s.Steps = s.Steps[:3] // the first exchange alone
		return s, false
	})
	if err == nil || !strings.Contains(err.Error(), "without having heard") {
		t.Errorf("got %v", err)
	}
}
