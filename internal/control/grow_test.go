package control

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/simnet"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// growing is a cluster whose first hosts are a job, and whose others wait to join it.
type growing struct {
	*cluster
	members int
	ctx     context.Context
	stop    func() // ends the newcomers' waits
	waits   sync.WaitGroup
}

// exchangeOnce stands in for the engine's set-up.
func exchangeOnce(ctx context.Context, g *Group) (discard func(), err error) {
	_, err = g.Exchange(ctx, nil)
	g.Opened()
	return func() { _ = g.Close() }, err
}

// startGrowing returns once all newcomers wait. Each calls admitted if it gets in.
func startGrowing(c *cluster, members int, admitted func(host int, g *Group)) *growing {
	store := new(testrank.Store)
	config := func(host int) Config {
		cfg := c.config(host)
		cfg.Size = members
		cfg.Store, cfg.Addr = store, ""
		return cfg
	}
	w := &growing{cluster: c, members: members}
	w.ctx, w.stop = context.WithTimeout(c.Context(), 50*time.Second)
	testrank.Each(members, func(rank int) {
		var err error
		if c.groups[rank], err = Join(w.ctx, config(rank)); err != nil {
			c.Error(err)
		}
	})
	for host := members; host < len(c.hosts); host++ {
		w.waits.Go(func() {
			if g, err := JoinRunning(w.ctx, config(host), exchangeOnce); err == nil {
				admitted(host, g)
			}
		})
	}
	time.Sleep(time.Second)
	w.wantWaiting(len(c.hosts) - members)
	return w
}

func (w *growing) finish() {
	w.stop()
	w.waits.Wait()
}

func (w *growing) wantWaiting(n int) {
	w.Helper()
	for rank, g := range w.groups[:w.members] {
		if got := g.Waiting(); got != n {
			w.Errorf("rank %d sees %d waiting, want %d", rank, got, n)
		}
	}
}

// after lets the network carry on for some steps, then calls strike on a goroutine
// of its own, and from then on goes by fate. A fake clock stands still during Grow,
// so no time would fall inside it.
func (w *growing) after(steps int, strike func(), fate func(from, to int) simnet.Fate) {
	w.net.Filter(func(from, to netip.Addr) simnet.Fate {
		steps--
		if steps == -1 {
			go strike()
		}
		if steps >= 0 {
			return simnet.Pass
		}
		a, _ := simnet.Place(from)
		b, _ := simnet.Place(to)
		return fate(a, b)
	})
}

func TestWaitingFollowsTheNewcomers(t *testing.T) {
	simulate(t, 23, func(c *cluster) {
		w := startGrowing(c, 20, func(int, *Group) { c.Error("nobody called Grow") })
		defer w.finish()
		c.hosts[20].Kill()
		time.Sleep(time.Second)
		w.wantWaiting(2)
		c.isolate(21)
		time.Sleep(testPeerTimeout + time.Second)
		w.wantWaiting(1)

		began := time.Now()
		testrank.Each(w.members, func(rank int) {
			wanted, cancel := context.WithTimeout(w.ctx, time.Duration(2+rank)*time.Second)
			defer cancel()
			if _, _, err := c.groups[rank].Grow(w.ctx, wanted, 2, exchangeOnce); !errors.Is(err, ErrNoNewcomers) || !errors.Is(err, context.DeadlineExceeded) {
				c.Errorf("rank %d: %v", rank, err)
			}
		})
		if took := time.Since(began); took > 2*time.Second+2*roundTime {
			c.Errorf("giving up took %v", took)
		}
		c.wantWorking(c.groups)
		c.net.Cut(nil)
	})
}

// A newcomer or a member dies, or a newcomer freezes, at each stage of a Grow.
func TestGrowOutlivesALossAtAnyStep(t *testing.T) {
	outcomes := map[string]int{}
	for seed := range seeds(uint64(*partitionSeeds)) {
		rng := rand.New(rand.NewPCG(seed, 2))
		const members, spares = 3, 3
		victim, freeze := rng.IntN(members+spares-1), rng.IntN(2) == 0
		simulate(t, members+spares, func(c *cluster) {
			var mu sync.Mutex
			final := map[int]*Group{}
			// settle shrinks until the group is rid of the victim.
			settle := func(host int, g *Group) {
				time.Sleep(3 * testPeerTimeout)
				for g.Fault() != nil && host != victim {
					next, err := g.Shrink(c.Context(), nil)
					if err != nil && victim < members && g.Size() > members && strings.Contains(err.Error(), "no majority") {
						// At the last step, for all that these know, it has gone on with the newcomers.
						next, err = g.Shrink(c.Context(), []int{victim, members, members + 1})
					}
					if err != nil {
						c.Errorf("seed %d, host %d: %v", seed, host, err)
						break
					}
					_ = g.Close()
					g = next
				}
				mu.Lock()
				defer mu.Unlock()
				final[host] = g
			}
			w := startGrowing(c, members, settle)
			strike := c.hosts[victim].Kill
			if freeze {
				strike = func() {}
			}
			w.after(rng.IntN(900), strike, func(from, to int) simnet.Fate {
				if freeze && (from == victim) != (to == victim) {
					return simnet.Drop
				}
				return simnet.Pass
			})
			testrank.Each(members, func(rank int) {
				g := c.groups[rank]
				next, grown, err := g.Grow(w.ctx, w.ctx, 2, exchangeOnce)
				if rank != victim && (next == nil || victim >= members && (!grown || g.Fault() != nil)) {
					c.Errorf("seed %d, rank %d: grown is %v, and the old group has %v: %v", seed, rank, grown, g.Fault(), err)
				}
				if next != nil {
					_ = g.Close()
					settle(rank, next)
				}
			})
			time.Sleep(3 * testPeerTimeout)
			w.finish()

			var working []*Group
			for host, g := range final {
				if host != victim {
					working = append(working, g)
				}
				_ = c.groups[min(host, members-1)].Close()
			}
			if len(working) < members-1 || slices.ContainsFunc(working, func(g *Group) bool { return g.id != working[0].id }) {
				c.Errorf("seed %d: the ranks are not in one group", seed)
			} else if working[0].Size() == len(working) { // or else the victim was never struck
				c.wantWorking(working)
				outcomes[map[bool]string{true: "larger", false: "smaller"}[len(working) > members]]++
			}
			c.net.Cut(nil)
			for host, g := range final {
				c.groups[host] = g
			}
		})
	}
	if !testing.Short() && (outcomes["larger"] == 0 || outcomes["smaller"] == 0) {
		t.Errorf("the seeds miss an outcome: %v", outcomes)
	}
	t.Log(outcomes)
}

// The newcomers would give any one member a majority of the larger group.
func TestNoPartitionMakesTwoJobsOfAGrowingOne(t *testing.T) {
	outcomes := map[int]int{} // by the members that took the group for grown
	for seed := range seeds(uint64(*partitionSeeds) / 2) {
		rng := rand.New(rand.NewPCG(seed, 3))
		const members, newcomers = 3, 2
		simulate(t, members+newcomers, func(c *cluster) {
			var l lineage
			ctx, cancel := context.WithTimeout(c.Context(), 25*time.Second)
			defer cancel()
			train := func(host int, g *Group, forebears ...uint64) {
				last, _ := l.train(ctx, c, g, rand.New(rand.NewPCG(seed, uint64(4+host))), func(int) bool { return false }, forebears...)
				<-ctx.Done()
				_ = last.Close()
			}
			w := startGrowing(c, members, func(host int, g *Group) { train(host, g, 0) })
			defer w.finish()

			fate := randomFilter(rng, len(c.hosts))
			if alone := rng.IntN(members) * rng.IntN(2); seed%4 != 0 {
				fate = func(from, to int) simnet.Fate {
					if (from == alone || from >= members) != (to == alone || to >= members) {
						return simnet.Drop
					}
					return simnet.Pass
				}
			}
			// Nothing is at stake until the members have set the larger group up.
			var ready, grew atomic.Int32
			steps := 55 + rng.IntN(30) // they decide at about 70
			setUp := func(ctx context.Context, g *Group) (func(), error) {
				discard, err := exchangeOnce(ctx, g)
				if ready.Add(1) == members {
					w.after(steps, func() {}, fate)
				}
				return discard, err
			}
			defer time.AfterFunc(time.Duration(5+rng.IntN(15))*time.Second, func() { c.net.Cut(nil) }).Stop()
			testrank.Each(members, func(rank int) {
				g := c.groups[rank]
				next, grown, _ := g.Grow(ctx, ctx, newcomers, setUp)
				if next == nil {
					train(rank, g)
					return
				}
				if grown {
					grew.Add(1)
				}
				_ = g.Close()
				train(rank, next, 0)
			})
			outcomes[int(grew.Load())]++
		})
	}
	if !testing.Short() && len(outcomes) < 2 {
		t.Errorf("the seeds miss an outcome: %v", outcomes)
	}
	t.Log(outcomes)
}
