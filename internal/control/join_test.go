package control

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func TestJoinGathersInfoAndKeys(t *testing.T) {
	for _, size := range []int{1, 2, 3, 17, 70} {
		simulate(t, size, func(c *cluster) {
			c.join(func(cfg *Config) {
				cfg.Info = fmt.Append(nil, "info", cfg.Rank)
			})
			for _, g := range c.groups {
				for rank := range size {
					if got := g.Host(rank) + string(g.Info(rank)); got != fmt.Sprint("host", rank, "info", rank) {
						c.Fatalf("rank %d has %q for rank %d", g.Rank(), got, rank)
					}
				}
				if g.Key("a") != c.groups[0].Key("a") || g.Key("a") == g.Key("b") {
					c.Errorf("rank %d: keys must depend on the label alone", g.Rank())
				}
			}
			c.wantWorking(c.groups)
			c.wantWorking(c.groups)
		})
	}
}

func TestDifferencesFailJoinEverywhere(t *testing.T) {
	for name, tc := range map[string]struct {
		edit func(*Config)
		want []string
	}{
		"size":    {func(c *Config) { c.Size = 6 }, []string{"world size", "has 6", "has 5"}},
		"rank":    {func(c *Config) { c.Rank = 1 }, []string{"duplicate rank", "rank 1"}},
		"rank 0":  {func(c *Config) { c.Rank = 0 }, []string{"duplicate rank", "rank 0"}},
		"setting": {func(c *Config) { c.Settings = map[string]string{"WEFT_ALGO": "ring"} }, []string{`WEFT_ALGO="ring"`, `WEFT_ALGO=""`}},
		"local":   {func(c *Config) { c.LocalErr = errors.New("no adapter") }, []string{"no adapter"}},
	} {
		for _, odd := range []int{0, 3} {
			if odd == 0 && name == "rank 0" || odd == 0 && name == "rank" {
				continue
			}
			t.Run(fmt.Sprint(name, " on ", odd), func(t *testing.T) {
				simulate(t, 5, func(c *cluster) {
					began := time.Now()
					for _, err := range c.tryJoin(func(cfg *Config) {
						time.Sleep(time.Duration(cfg.Rank) * 300 * time.Millisecond)
						if cfg.Rank == odd {
							tc.edit(cfg)
						}
					}) {
						c.wantText(err, tc.want...)
					}
					if took := time.Since(began); took > 4*time.Second {
						c.Errorf("took %v", took)
					}
				})
			})
		}
	}
}

func TestMissingRanksAreNamedAtTheDeadline(t *testing.T) {
	for _, absent := range []int{0, 2} {
		for _, impatient := range []int{-1, 0, 1} {
			simulate(t, 4, func(c *cluster) {
				began := time.Now()
				for rank, err := range c.tryJoin(func(cfg *Config) {
					switch cfg.Rank {
					case absent:
						cfg.Size = 0
					case impatient:
						cfg.Timeout = time.Second
					}
				}) {
					if rank != absent && !errors.Is(err, context.DeadlineExceeded) {
						c.Errorf("rank %d: %v", rank, err)
					} else if rank != absent {
						c.wantText(err, fmt.Sprint("rank ", absent), "missing", "WEFT_TIMEOUT")
					}
				}
				if took := time.Since(began); took > time.Minute+time.Second {
					c.Errorf("took %v", took)
				}
				if impatient != 0 {
					c.wantText(errors.New(c.log.String()), "start-up is waiting for", fmt.Sprint("rank ", absent))
				}
			})
		}
	}
}

// barrierStore is like an MPI launcher's, whose Set waits for every rank too.
type barrierStore struct{ testrank.Store }

func (*barrierStore) Set(ctx context.Context, _ string, _ []byte) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestAWaitInTheStoreIsWarnedOf(t *testing.T) {
	for present, want := range []string{"start-up is waiting for the store", "start-up is waiting for rank 0"} {
		simulate(t, 2, func(c *cluster) {
			cfg := c.config(present)
			cfg.Store = new(barrierStore)
			logged := make(chan string, 1)
			time.AfterFunc(6*time.Second, func() { logged <- c.log.String() })
			if _, err := Join(c.Context(), cfg); !errors.Is(err, context.DeadlineExceeded) {
				c.Errorf("rank %d: %v", present, err)
			}
			if early := <-logged; strings.Count(early, want) != 1 {
				c.Errorf("after 6 s, rank %d had logged %q", present, early)
			}
		})
	}
}

func TestJoinCanBeCancelledAtAnyMoment(t *testing.T) {
	for delay := time.Duration(0); delay < 60*time.Millisecond; delay += 1700 * time.Microsecond {
		simulate(t, 6, func(c *cluster) {
			ctx, cancel := context.WithCancel(c.Context())
			defer time.AfterFunc(delay, cancel).Stop()
			began := time.Now()
			testrank.Each(6, func(rank int) {
				time.Sleep(time.Duration(5-rank) * 5 * time.Millisecond)
				var err error
				if c.groups[rank], err = Join(ctx, c.config(rank)); err != nil && !errors.Is(err, context.Canceled) {
					c.Errorf("rank %d: %v", rank, err)
				}
			})
			if took := time.Since(began); took > 2*time.Second {
				c.Errorf("took %v", took)
			}
		})
	}
}

func TestRanksThatDieDuringStartUp(t *testing.T) {
	for _, victim := range []int{0, 1, 7} {
		simulate(t, 20, func(c *cluster) {
			time.AfterFunc(time.Second, c.hosts[victim].Kill)
			failures := c.tryJoin(func(cfg *Config) {
				if cfg.Rank == 19 {
					time.Sleep(2 * time.Second)
				}
			})
			for rank, err := range failures {
				if e, ok := errors.AsType[*errs.RankError](err); rank != victim && rank != 19 && (!ok || e.Rank != victim) {
					c.Errorf("rank %d: got %v, want a RankError for rank %d", rank, err, victim)
				}
			}
		})
	}
}

func TestRestartedRankRegistersAgain(t *testing.T) {
	simulate(t, 3, func(c *cluster) {
		c.join(func(cfg *Config) {
			switch cfg.Rank {
			case 1:
				first := *cfg
				first.Timeout = time.Second
				_, err := Join(c.Context(), first)
				c.wantText(err, "missing rank 2")
			case 2:
				time.Sleep(5 * time.Second)
			}
		})
		c.wantWorking(c.groups)
	})
}

func TestWrongTokenIsTurnedAway(t *testing.T) {
	simulate(t, 2, func(c *cluster) {
		c.join(func(cfg *Config) {
			cfg.Token = "the secret"
			if cfg.Rank == 1 {
				stranger := *cfg
				stranger.Token = "a guess"
				_, err := Join(c.Context(), stranger)
				c.wantText(err, "WEFT_TOKEN")
			}
		})
		c.wantWorking(c.groups)
	})
}

func TestJoinAgainWhileTheOldJobLives(t *testing.T) {
	for _, store := range []Store{nil, new(testrank.Store)} {
		simulate(t, 5, func(c *cluster) {
			edit := func(cfg *Config) {
				cfg.Store = store
				if cfg.Rank == 0 {
					time.Sleep(time.Second) // the others find a stale key first
				}
			}
			c.join(edit)
			old := append([]*Group(nil), c.groups...)
			defer closeAll(old)
			c.join(edit)
			c.wantWorking(c.groups)
			c.wantWorking(old)
			if old[0].Key("") == c.groups[0].Key("") {
				c.Error("two jobs share a key")
			}
		})
	}
}

func TestBadConfig(t *testing.T) {
	c := &cluster{TB: t}
	for want, cfg := range map[string]Config{
		"Size is 0":       {},
		"Rank is 2":       {Rank: 2, Size: 2},
		"MASTER_ADDR":     {Size: 2},
		"not host:port":   {Size: 2, Addr: "node0"},
		"negative":        {Size: 1, Timeout: -1},
		"WEFT_PORT_RANGE": {Size: 1, PortRange: "9-1"},
	} {
		_, err := Join(t.Context(), cfg)
		c.wantText(err, want)
	}
}

func TestRejoiningOverTCPLeaksNothing(t *testing.T) {
	const size, rounds = 5, 30
	addr := testrank.Addr(t)
	before, _ := os.ReadDir("/dev/fd")
	testrank.Each(size, func(rank int) {
		for range rounds {
			g, err := Join(t.Context(), Config{Rank: rank, Size: size, Addr: addr, Timeout: 20 * time.Second})
			if err != nil {
				t.Errorf("rank %d: %v", rank, err)
				return
			}
			if payloads, err := g.Exchange(t.Context(), []byte{1}); err != nil || len(payloads) != size {
				t.Errorf("rank %d: %d payloads: %v", rank, len(payloads), err)
			}
			_ = g.Close()
		}
	})
	if after, _ := os.ReadDir("/dev/fd"); len(after) > len(before) {
		t.Errorf("descriptors went from %d to %d", len(before), len(after))
	}
}
