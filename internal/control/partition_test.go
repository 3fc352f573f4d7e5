package control

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/simnet"
	"github.com/weftccl/weft/internal/testing/testrank"
)

var partitionSeeds = flag.Int("seeds", 50, "how many seeds TestNoPartitionMakesTwoJobs runs")

// filter gives a fate to the traffic from one host to another.
func (c *cluster) filter(fate func(from, to int) simnet.Fate) {
	c.net.Filter(func(a, b netip.Addr) simnet.Fate {
		from, _ := simnet.Place(a)
		to, _ := simnet.Place(b)
		return fate(from, to)
	})
}

// separate gives a fate to the traffic between the listed hosts and the others.
func (c *cluster) separate(fate simnet.Fate, hosts ...int) {
	c.filter(func(from, to int) simnet.Fate {
		if slices.Contains(hosts, from) == slices.Contains(hosts, to) {
			return simnet.Pass
		}
		return fate
	})
}

func TestAnOutageInsideThePeerTimeoutKillsNothing(t *testing.T) {
	for fate := simnet.Drop; fate < simnet.Fates; fate++ {
		simulate(t, 12, func(c *cluster) {
			c.join(func(cfg *Config) { cfg.PeerTimeout = DefaultPeerTimeout })
			c.separate(fate, 0, 1)
			time.AfterFunc(12*time.Second, func() { c.net.Cut(nil) })
			ctx, cancel := context.WithTimeout(c.Context(), 15*time.Second)
			defer cancel()
			c.stall(ctx, 6, 0, 0) // the first use of this link
			c.wantWorking(c.groups)

			c.hosts[0].Kill()
			time.Sleep(time.Second)
			c.wantBlame(c.groups, 0, "process ended")
		})
	}
}

func TestAKillIsKnownInTrafficAndInReconnection(t *testing.T) {
	for name, before := range map[string]func(c *cluster, victim int){
		"with unread bytes": func(c *cluster, victim int) {
			c.separate(simnet.Drop, victim)
			_, _ = c.groups[1-victim].Stream(victim, 0).Write([]byte{1})
			time.Sleep(time.Millisecond)
		},
		"after a reset": func(c *cluster, _ int) {
			c.net.Reset(func(_, _ int) bool { return true })
			time.Sleep(5 * time.Millisecond)
		},
		"on another rail": func(c *cluster, _ int) { c.loseRail(0) },
	} {
		for victim := range 2 {
			t.Run(fmt.Sprint(name, victim), func(t *testing.T) {
				simulate(t, 2, func(c *cluster) {
					c.join(nil)
					before(c, victim)
					c.hosts[victim].Kill()
					if name != "on another rail" {
						c.net.Cut(nil)
					}
					time.Sleep(time.Second)
					c.wantBlame(c.groups, victim, "process ended")
					c.shrink([]int{victim}, nil)
					c.wantSurvivors(victim)
				})
			})
		}
	}
}

// The three that went on are one when two of them die, and only those two's hosts
// come back.
func TestDeathsOnTheOtherSideMakeNoMajority(t *testing.T) {
	simulate(t, 5, func(c *cluster) {
		c.join(nil)
		c.isolate(3, 4)
		c.shrink(nil, nil)
		c.net.Reset(func(a, b int) bool { return a >= 3 != (b >= 3) }) // with the decision in them
		c.hosts[0].Kill()
		c.hosts[2].Kill()
		c.shrink([]int{0, 2, 3, 4}, nil)
		c.wantSurvivors(0, 2, 3, 4)
		c.isolate(1)
		for _, rank := range []int{3, 4} {
			for _, dead := range []int{0, 2} {
				c.groups[rank].job.Node.Died(dead, errors.New("a rank on its host saw it end"))
			}
		}
		time.Sleep(time.Second)
		for _, err := range c.shrink([]int{0, 1, 2}, nil)[3:] {
			c.wantText(err, "no majority")
		}
	})
}

func TestHalfIsEnoughOnlyAfterADeath(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		c.join(nil)
		c.isolate(0, 1)
		for _, err := range c.shrink(nil, func(rank int) []int { return []int{(rank/2*2 + 2) % 4} }) {
			c.wantText(err, "no majority")
		}
	})
	simulate(t, 4, func(c *cluster) {
		c.join(nil)
		c.hosts[0].Kill()
		c.isolate(1)
		if err := errors.Join(c.shrink([]int{0, 1}, nil)...); err != nil {
			c.Fatal(err)
		}
		c.wantSurvivors(0, 1)
	})
}

func TestAMajorityThatEndsLeavesNoEvidence(t *testing.T) {
	for _, killed := range []bool{false, true} {
		simulate(t, 3, func(c *cluster) {
			c.join(nil)
			c.isolate(2)
			c.shrink([]int{2}, nil)
			if killed {
				c.hosts[0].Kill()
				c.hosts[1].Kill()
			}
			closeAll(c.groups[:2])
			c.net.Cut(nil)
			time.Sleep(time.Second)
			if c.shrink([]int{0, 1}, nil)[2] == nil {
				c.Error("the minority went on")
			}
		})
	}
}

func TestCloseDoesNotWaitForARankThatWasLeftOut(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		c.join(func(cfg *Config) { cfg.PeerTimeout = DefaultPeerTimeout })
		c.isolate(2)
		c.shrink([]int{2}, func(int) []int { return []int{2} })
		began := time.Now()
		closeAll(c.groups[:2])
		if took := time.Since(began); took > 1500*time.Millisecond {
			c.Errorf("took %v", took)
		}
	})
}

// randomFilter returns a partition of any kind.
func randomFilter(rng *rand.Rand, size int) func(from, to int) simnet.Fate {
	side := make([]int, size)
	sides := 2 + rng.IntN(4)/3
	for i := range side {
		side[i] = rng.IntN(sides)
	}
	common := 1 + simnet.Fate(rng.IntN(int(simnet.Fates)-1))
	kind := rng.IntN(6)
	fates := make([]simnet.Fate, size*size)
	for i := range fates {
		switch from, to := side[i/size], side[i%size]; {
		case from == to:
		case kind == 0 && from < to: // one-way
		case kind == 1 && min(i/size, i%size) == 0: // host 0 reaches both sides
		case kind == 2: // each pair and direction for itself
			fates[i] = simnet.Fate(rng.IntN(int(simnet.Fates)))
		default:
			fates[i] = common
		}
	}
	return func(from, to int) simnet.Fate { return fates[from*size+to] }
}

// lineage records, for one communicator and all that Shrink makes of it, which
// groups have worked.
type lineage struct {
	mu     sync.Mutex
	worked []workedGroup
}

type workedGroup struct {
	id        uint64
	members   []int
	forebears []uint64
}

// record fails the test unless g descends from every group that has worked, or one
// of those descends from it. A branch whose ranks have all ended no longer counts.
func (l *lineage) record(c *cluster, g *Group, forebears []uint64, ended func(rank int) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	own := workedGroup{id: g.id, forebears: forebears}
	for rank := range g.Size() {
		own.members = append(own.members, g.jobRank(rank))
	}
	for _, other := range l.worked {
		if other.id == own.id {
			return
		}
		related := slices.Contains(own.forebears, other.id) || slices.Contains(other.forebears, own.id)
		if !related && slices.ContainsFunc(other.members, func(rank int) bool { return !ended(rank) }) {
			c.Errorf("ranks %v go on, and so did %v", own.members, other.members)
		}
	}
	l.worked = append(l.worked, own)
}

// train works and shrinks until ctx ends or it loses too many Shrinks. It reports
// whether it lost.
func (l *lineage) train(ctx context.Context, c *cluster, g *Group, rng *rand.Rand, ended func(int) bool, forebears ...uint64) (last *Group, lost bool) {
	for patience := 1 + rng.IntN(12); ctx.Err() == nil; {
		time.Sleep(time.Duration(500+rng.IntN(rng.IntN(8000)+1)) * time.Millisecond)
		if _, err := g.Exchange(ctx, nil); err == nil {
			l.record(c, g, forebears, ended)
			continue
		}
		limited, cancel := context.WithTimeout(ctx, time.Duration(1+rng.IntN(30))*time.Second)
		next, err := g.Shrink(limited, nil)
		cancel()
		if err == nil {
			forebears = append(slices.Clone(forebears), g.id)
			_ = g.Close()
			g = next
			continue
		}
		patience--
		if patience == 0 {
			return g, true
		}
	}
	return g, false
}

func TestNoPartitionMakesTwoJobs(t *testing.T) {
	var shrunk, losers int
	for seed := range seeds(uint64(*partitionSeeds)) {
		rng := rand.New(rand.NewPCG(seed, 1))
		size := 2 + rng.IntN(6)
		simulate(t, size, func(c *cluster) {
			c.join(nil)
			ctx, cancel := context.WithTimeout(c.Context(), 70*time.Second)
			defer cancel()
			var mu sync.Mutex
			killed := make([]bool, size)
			kill := func(rank int) {
				mu.Lock()
				defer mu.Unlock()
				killed[rank] = true
				c.hosts[rank].Kill()
			}
			ended := func(rank int) bool {
				mu.Lock()
				defer mu.Unlock()
				return killed[rank]
			}

			members := rng.Perm(size)[:2+rng.IntN(size-1)]
			var lineages [2]lineage
			var work sync.WaitGroup
			for rank, world := range c.groups {
				for i, g := range []*Group{world, world.Sub(1, members)} {
					if g == nil {
						continue
					}
					g.Opened()
					own := rand.New(rand.NewPCG(seed, uint64(2+2*rank+i)))
					work.Go(func() {
						last, lost := lineages[i].train(ctx, c, g, own, ended)
						if lost && own.IntN(2) == 0 {
							kill(rank) // it exits without closing
						}
						_ = last.Close()
						mu.Lock()
						defer mu.Unlock()
						if lost {
							losers++
						}
					})
				}
			}
			for range 1 + rng.IntN(6) {
				time.Sleep(time.Duration(rng.IntN(12_000)) * time.Millisecond)
				switch rng.IntN(8) {
				case 0:
					kill(rng.IntN(size))
				case 1:
					c.net.Reset(func(_, _ int) bool { return true })
				case 2, 3:
					c.net.Cut(nil)
				default:
					c.filter(randomFilter(rng, size))
				}
			}
			work.Wait()
			if len(lineages[0].worked) > 1 {
				shrunk++
			}
			if c.Failed() {
				c.Fatalf("seed %d", seed)
			}
		})
	}
	t.Logf("%d jobs shrank, and %d ranks lost", shrunk, losers)
	if shrunk == 0 || losers == 0 {
		t.Error("the faults did too little")
	}
}

func TestAKilledRankIsNamedSoonDuringJoin(t *testing.T) {
	for delay := time.Duration(0); delay < 60*time.Millisecond; delay += 3 * time.Millisecond {
		simulate(t, 6, func(c *cluster) {
			time.AfterFunc(time.Second+delay, c.hosts[2].Kill)
			testrank.Each(6, func(rank int) {
				if rank == 5 {
					time.Sleep(time.Second)
				}
				began := time.Now()
				g, err := Join(c.Context(), c.config(rank))
				c.groups[rank] = g
				if err == nil {
					<-g.Done()
					err = g.Fault()
				}
				if rank != 2 {
					c.wantText(err, "rank 2 on host2")
					if took := time.Since(began); took > 2100*time.Millisecond {
						c.Errorf("after %v, rank %d took %v", delay, rank, took)
					}
				}
			})
		})
	}
}
