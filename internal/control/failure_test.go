package control

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/testing/simnet"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func TestKillIsNamedWithinASecond(t *testing.T) {
	for _, tc := range [][2]int{{2, 0}, {2, 1}, {40, 0}, {40, 23}} {
		simulate(t, tc[0], func(c *cluster) {
			c.join(nil)
			c.hosts[tc[1]].Kill()
			time.Sleep(600 * time.Millisecond)
			c.wantBlame(c.groups, tc[1], "process ended")
		})
	}
}

func TestSilenceIsNamedAtThePeerTimeout(t *testing.T) {
	for _, timeout := range []time.Duration{time.Second, 3 * time.Second, DefaultPeerTimeout} {
		for idle := time.Duration(0); idle < 1100*time.Millisecond; idle += 130 * time.Millisecond {
			simulate(t, 7, func(c *cluster) {
				c.join(func(cfg *Config) { cfg.PeerTimeout = timeout })
				time.Sleep(time.Second + idle)
				c.isolate(3)
				time.Sleep(timeout * 89 / 100)
				c.wantHealthy(c.groups...)
				time.Sleep(timeout*11/100 + 760*time.Millisecond)
				c.wantBlame(c.groups, 3, "WEFT_PEER_TIMEOUT")
			})
		}
	}
}

func TestAbortCarriesItsCause(t *testing.T) {
	simulate(t, 20, func(c *cluster) {
		cause := errors.New("the loss is NaN")
		testrank.Each(20, func(rank int) {
			var err error
			if c.groups[rank], err = Join(c.Context(), c.config(rank)); err != nil {
				c.Errorf("an abort after Join failed it on rank %d: %v", rank, err)
			} else if rank == 1 {
				c.groups[rank].Abort(cause)
				_ = c.groups[rank].Close()
			}
		})
		synctest.Wait()
		c.wantBlame(c.groups, 1, cause.Error())
		if !errors.Is(c.groups[1].Err(), cause) {
			c.Errorf("the aborting rank has %v", c.groups[1].Err())
		}
	})
}

func TestStreamsSurviveResetsAndALostRail(t *testing.T) {
	for seed := range seeds(5) {
		simulate(t, 6, func(c *cluster) {
			c.join(func(cfg *Config) { cfg.PeerTimeout = 6 * time.Second })
			rng := rand.New(rand.NewPCG(seed, 0))
			sent := make([]byte, 300<<10)
			_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(sent)
			var resets int
			testrank.Each(13, func(i int) {
				switch rank := i % 6; i / 6 {
				case 0:
					for chunk := range slices.Chunk(sent, 3000) {
						_, _ = c.groups[rank].Stream((rank+3)%6, 1).Write(chunk)
						time.Sleep(100 * time.Millisecond)
					}
					_ = c.groups[rank].Stream((rank+3)%6, 2).Close()
				case 1:
					got := make([]byte, len(sent))
					if _, err := io.ReadFull(c.groups[rank].Stream((rank+3)%6, 1), got); err != nil || !bytes.Equal(got, sent) {
						c.Errorf("seed %d, rank %d read other bytes: %v", seed, rank, err)
					}
				default:
					for range 50 {
						time.Sleep(100 * time.Millisecond)
						resets += c.net.Reset(func(_, _ int) bool { return rng.IntN(3) == 0 })
					}
					c.net.Cut(func(a, _ netip.Addr) bool { _, rail := simnet.Place(a); return rail == 0 })
				}
			})
			time.Sleep(time.Minute)
			c.wantWorking(c.groups)
			if resets < 100 || !strings.Contains(c.log.String(), "moved to another rail") {
				c.Errorf("seed %d: %d resets, and the log is:\n%s", seed, resets, c.log.String())
			}
		})
	}
}

func TestStreamLifeCycle(t *testing.T) {
	simulate(t, 2, func(c *cluster) {
		if err := errors.Join(c.tryJoin(nil)...); err != nil {
			c.Fatal(err)
		}
		out := c.groups[0].Stream(1, 7)
		_, _ = out.Write([]byte("one"))
		_, _ = out.Write([]byte("two"))
		_ = out.Close()
		synctest.Wait()
		c.groups[1].Attach(c.engines[1])
		synctest.Wait()
		if got := c.engines[1].incoming; !slices.Equal(got, []streamKey{{0, 7}}) {
			c.Errorf("Incoming: %v", got)
		}
		if got, err := io.ReadAll(c.groups[1].Stream(0, 7)); string(got) != "onetwo" || err != nil {
			c.Errorf("read %q, %v", got, err)
		}
		blocked := c.groups[1].Stream(0, 8)
		time.AfterFunc(time.Second, func() { _ = blocked.Close() })
		_, err := blocked.Read(make([]byte, 1))
		c.wantText(err, "closed pipe")
		closed := make(chan error)
		time.AfterFunc(time.Second, func() { closed <- c.groups[0].Close() })
		_, err = c.groups[1].Stream(0, 9).Read(make([]byte, 1))
		<-closed // the harness counts sockets next
		c.wantText(err, "rank 0", "closed")
		c.wantHealthy(c.groups[1])
	})
}

func TestCloseHarmsOnlyThoseWhoWait(t *testing.T) {
	for _, waiter := range []int{1, 10} { // a neighbour, and a rank with no link
		simulate(t, 20, func(c *cluster) {
			c.join(nil)
			_ = c.groups[0].Close()
			time.Sleep(time.Minute)
			c.wantHealthy(c.groups[1:]...)
			c.engines[waiter].start("Barrier")
			began := time.Now()
			c.stall(c.Context(), waiter, 1, 0)
			if took := time.Since(began); took > time.Second {
				c.Errorf("took %v", took)
			}
			synctest.Wait()
			c.wantBlame(c.groups, 0, "closed", "Barrier")
		})
	}
}

func (c *cluster) wantMismatch(a, b string) {
	c.Helper()
	synctest.Wait()
	for _, g := range c.groups {
		e, ok := errors.AsType[*errs.MismatchError](g.Err())
		if errors.Is(g.Err(), errs.ErrClosed) {
			continue
		}
		if !ok || e.Calls != [2]string{a, b} && e.Calls != [2]string{b, a} {
			c.Fatalf("rank %d: got %v, want a mismatch of %s and %s", g.Rank(), g.Err(), a, b)
		}
		for i, rank := range e.Ranks {
			if !slices.Contains(c.engines[rank].calls, e.Calls[i]) {
				c.Errorf("%v, but rank %d made no such call", e, rank)
			}
		}
	}
}

func TestStalledRanksFindAMismatch(t *testing.T) {
	for _, closes := range []bool{false, true} {
		simulate(t, 9, func(c *cluster) {
			c.join(nil)
			began := time.Now()
			testrank.Each(9, func(rank int) {
				if rank == 4 {
					c.engines[rank].start("Barrier", "Broadcast")
					if closes {
						_ = c.groups[rank].Close()
					}
					return
				}
				time.Sleep(time.Second)
				c.engines[rank].start("Barrier", "AllReduce")
				c.stall(c.Context(), rank, 2, (rank+1)%9)
			})
			c.wantMismatch("Broadcast", "AllReduce")
			if took := time.Since(began); took > 2*time.Second {
				c.Errorf("took %v", took)
			}
		})
	}
}

func TestMismatchFindsTheEarliestCall(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		c.join(nil)
		if err := c.groups[0].Mismatch(1, 2, never); err != nil {
			c.Errorf("with equal logs: %v", err)
		}
		for rank, e := range c.engines {
			e.start(fmt.Sprint("Broadcast from ", rank/2))
			e.start(slices.Repeat([]string{"Scatter"}, 500)...)
			e.start(fmt.Sprint("Gather ", rank))
		}
		c.wantText(c.groups[0].Mismatch(502, 2, never), "rank 0 called Broadcast from 0", "rank 2 called Broadcast from 1")
		c.wantMismatch("Broadcast from 0", "Broadcast from 1")
	})
}

func never() bool { return false }

func TestASlowPeerIsWaitedForToExplainAFailure(t *testing.T) {
	const slow = 10 * time.Second
	lost := errors.New("connection reset")
	impatient := func() bool { return true }
	for _, tc := range []struct {
		want    string
		silence time.Duration
		explain func(*Group) error
	}{
		{"rank 1 called Scatter", slow, func(g *Group) error { return g.Mismatch(1, 1, never) }},
		{"rank 1 called Scatter", slow, func(g *Group) error { return g.Blame(1, lost, never) }},
		{"lost its connection", slow, func(g *Group) error { return g.Blame(1, lost, impatient) }},
		{"frozen or unreachable", 2 * DefaultPeerTimeout, func(g *Group) error { return g.Mismatch(1, 1, never) }},
	} {
		simulate(t, 2, func(c *cluster) {
			c.join(func(cfg *Config) { cfg.PeerTimeout = DefaultPeerTimeout })
			c.engines[0].start("Gather")
			c.engines[1].start("Scatter")
			c.isolate(1)
			defer time.AfterFunc(tc.silence, func() { c.net.Cut(nil) }).Stop()
			c.wantText(tc.explain(c.groups[0]), tc.want)
		})
	}
}

func TestLateRanksAreWarnedOfAndThenNamed(t *testing.T) {
	simulate(t, 40, func(c *cluster) {
		c.join(nil)
		began := time.Now()
		testrank.Each(40, func(rank int) {
			if rank != 22 && rank != 23 {
				c.engines[rank].start("AllReduce")
				if rank == 21 {
					time.Sleep(30 * time.Second) // so the only direct waiter does not time out first
				}
				c.stall(c.Context(), rank, 1, (rank+1)%40)
			}
		})
		if took := time.Since(began); took < time.Minute || took > time.Minute+time.Second {
			c.Errorf("took %v", took)
		}
		synctest.Wait()
		c.wantBlame(c.groups, 22, "late", "AllReduce", "WEFT_TIMEOUT")
		if n := strings.Count(c.log.String(), `"AllReduce is waiting: not yet reached by ranks 22, 23" rank=0 `); n != 4 {
			c.Errorf("rank 0 warned %d times:\n%s", n, c.log.String())
		}
	})
}

func TestTimeoutFollowsAChainOfReceives(t *testing.T) {
	simulate(t, 6, func(c *cluster) {
		c.join(nil)
		testrank.Each(5, func(rank int) {
			time.Sleep(time.Duration(rank) * 5 * time.Second)
			c.stall(c.Context(), rank, 0, rank+1)
		})
		c.wantBlame(c.groups, 5, "late", "Recv")
	})
}

func TestTimeoutNamesAFrozenRankBeforeThePeerTimeoutDoes(t *testing.T) {
	simulate(t, 5, func(c *cluster) {
		c.join(func(cfg *Config) { cfg.PeerTimeout = time.Hour })
		c.isolate(4)
		testrank.Each(4, func(rank int) {
			time.Sleep(time.Duration(rank) * 5 * time.Second)
			c.engines[rank].start("AllReduce")
			c.stall(c.Context(), rank, 1, rank+1)
		})
		c.wantBlame(c.groups, 4, "does not answer", "tried 10.0.0.4")
	})
}

func TestDeadlockEndsAtTheTimeout(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		c.join(nil)
		testrank.Each(3, func(rank int) { c.stall(c.Context(), rank, 0, (rank+1)%3) })
		for _, g := range c.groups {
			c.wantText(g.Err(), "deadlocked", "Recv")
		}
	})
}

func TestBlamePrefersTheRealCause(t *testing.T) {
	lost := errors.New("connection reset")
	for want, fault := range map[string]func(c *cluster){
		"rank 5 on host5: rank 2 lost its connection to it: connection reset": func(*cluster) {},
		"rank 5 on host5: it has closed":                                      func(c *cluster) { go c.groups[5].Close() },
		"rank 5 on host5: its process ended":                                  func(c *cluster) { c.hosts[5].Kill() },
		"rank 7 on host7: out of memory":                                      func(c *cluster) { c.groups[7].Abort(errors.New("out of memory")) },
	} {
		simulate(t, 10, func(c *cluster) {
			c.join(nil)
			_, _ = c.groups[2].Stream(5, 0).Write([]byte("as when a connection is set up"))
			time.Sleep(time.Second)
			fault(c)
			c.wantText(c.groups[2].Blame(5, lost, never), want)
			synctest.Wait()
			c.wantText(c.groups[9].Fault(), want)
		})
	}
}

func TestChildrenOutliveTheirParentAndFailApart(t *testing.T) {
	simulate(t, 12, func(c *cluster) {
		c.join(nil)
		members := [2][]int{{10, 8, 6, 4, 2, 0}, {1, 3, 5, 7, 9, 11}}
		halves := [2][]*Group{make([]*Group, 6), make([]*Group, 6)}
		defer closeAll(halves[0])
		defer closeAll(halves[1])
		testrank.Each(12, func(rank int) {
			time.Sleep(time.Duration(rank) * time.Second)
			child := c.groups[rank].Sub(1, members[rank%2])
			halves[rank%2][child.Rank()] = child
			_ = c.groups[rank].Close()
			if _, err := child.Exchange(c.Context(), nil); err != nil {
				c.Error(err)
			}
		})
		c.hosts[8].Kill()
		time.Sleep(time.Second)
		c.wantBlame(halves[0], 1, "host8")
		c.wantWorking(halves[1])
	})
}

func TestCancelledExchangeReachesThePeers(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		c.join(nil)
		ctx, cancel := context.WithTimeout(c.Context(), time.Second)
		defer cancel()
		if _, err := c.groups[2].Exchange(ctx, nil); !errors.Is(err, context.DeadlineExceeded) {
			c.Errorf("got %v", err)
		}
		synctest.Wait()
		c.wantBlame(c.groups, 2, "deadline")
	})
}

func TestMismatchWithAClosedRankWaitsForTheFailure(t *testing.T) {
	simulate(t, 16, func(c *cluster) {
		c.join(nil)
		const unlinked = 11 // rank 0 has no link to it
		if err := c.groups[unlinked].Close(); err != nil {
			c.Errorf("closing: %v", err)
		}
		time.AfterFunc(400*time.Millisecond, func() { // after its ports are known to be shut
			c.groups[1].Fail(&errs.MismatchError{Ranks: [2]int{1, unlinked}, Calls: [2]string{"Reduce", "Scatter"}})
		})
		if e, ok := errors.AsType[*errs.MismatchError](c.groups[0].Mismatch(1, unlinked, never)); !ok || e.Calls[1] != "Scatter" {
			c.Errorf("got %v", e)
		}
	})
}

func TestAChildFailsWithItsParentUntilItHasOpened(t *testing.T) {
	for _, abortAt := range []time.Duration{0, 2 * time.Second} { // before and after Sub
		simulate(t, 4, func(c *cluster) {
			c.join(nil)
			time.AfterFunc(abortAt, func() { c.groups[3].Abort(errors.New("gave up")) })
			time.Sleep(time.Second)
			testrank.Each(3, func(rank int) {
				opened := c.groups[rank].Sub(1, []int{0, 1, 2})
				defer opened.Close()
				opened.Opened()
				waiting := c.groups[rank].Sub(2, []int{3, 2, 1, 0})
				defer waiting.Close()
				began := time.Now()
				if _, err := waiting.Exchange(c.Context(), nil); !errors.Is(c.groups[rank].Err(), c.groups[rank].Renumber(waiting, err)) || time.Since(began) > 3*time.Second {
					c.Errorf("rank %d: got %v after %v, want its parent's error", rank, err, time.Since(began))
				}
				c.wantHealthy(opened)
			})
		})
	}
}

func TestAChildsErrorsAreInItsParentsNumbering(t *testing.T) {
	for want, fault := range map[string]func(c *cluster, child *Group){
		"rank 1 on host1: its process ended":                                  func(c *cluster, _ *Group) { c.hosts[1].Kill() },
		"rank 1 on host1: no answer":                                          func(c *cluster, _ *Group) { c.isolate(1) },
		"rank 1 on host1: gave up":                                            func(_ *cluster, child *Group) { child.Abort(errors.New("gave up")) },
		"rank 1 on host1: it has closed the communicator, while rank 3 waits": func(_ *cluster, child *Group) { _ = child.Close() },
		"rank 1 on host1: it is late: rank 3 waited":                          func(*cluster, *Group) {},
		"rank 1 called A, but rank 3 called B":                                func(_ *cluster, child *Group) { child.Fail(errs.Mismatch(1, "A", 0, "B")) },
	} {
		simulate(t, 4, func(c *cluster) {
			c.join(nil)
			waiting, faulty := c.groups[3].Sub(1, []int{3, 1}), c.groups[1].Sub(1, []int{3, 1})
			defer closeAll([]*Group{waiting, faulty})
			time.Sleep(time.Second)
			fault(c, faulty)
			_, err := waiting.Exchange(c.Context(), nil)
			c.wantText(c.groups[3].Renumber(waiting, err), want)
		})
	}
}

func TestADeathStopsOnlyTheCallsThatNeedTheDeadRank(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		c.join(nil)
		slow, fast := c.groups[0], c.groups[1]
		c.engines[0].start("AllReduce")
		c.engines[1].start("AllReduce", "Barrier")
		c.hosts[3].Kill()
		time.Sleep(100 * time.Millisecond)
		c.wantBlame(c.groups, 3, "process ended")
		c.wantText(fast.GiveUp(2), "rank 3")
		time.Sleep(time.Second)
		for w, want := range map[Wait]bool{
			{Seq: 1, Peer: 1, Stalled: time.Hour, PeerFirst: true}: true,
			{Seq: 1, Peer: 2, Stalled: time.Hour}:                  true,
			{Seq: 1, Peer: 2, PeerFirst: true}:                     false, // it is late
			{Seq: 1, Peer: 3, Stalled: deathGrace / 2}:             true,
			{Seq: 1, Peer: 3, Stalled: deathGrace}:                 false,
			{Seq: 2, Peer: 1}:                                      false,
			{Peer: 2, Stalled: deathGrace}:                         false,
		} {
			slow.CanFinish(w) // it may have to ask
			time.Sleep(100 * time.Millisecond)
			if got := slow.CanFinish(w); got != want {
				c.Errorf("%+v: got %v", w, got)
			}
		}
	})
}
