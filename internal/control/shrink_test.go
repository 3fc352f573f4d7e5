package control

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/control/agree"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// shrink calls Shrink on every rank but those in skip, and replaces the groups
// that it succeeds on.
func (c *cluster) shrink(skip []int, exclude func(rank int) []int) []error {
	errs := make([]error, len(c.groups))
	testrank.Each(len(c.groups), func(rank int) {
		if slices.Contains(skip, rank) {
			return
		}
		var listed []int
		if exclude != nil {
			listed = exclude(rank)
		}
		next, err := c.groups[rank].Shrink(c.Context(), listed)
		errs[rank] = err
		if err == nil {
			_ = c.groups[rank].Close()
			c.groups[rank] = next
		}
	})
	return errs
}

// wantSurvivors checks that all but the given ranks form one working group.
func (c *cluster) wantSurvivors(without ...int) {
	c.Helper()
	var groups []*Group
	for rank, g := range c.groups {
		if slices.Contains(without, rank) {
			continue
		}
		if g.Rank() != len(groups) || g.Size() != len(c.groups)-len(without) || g.Host(g.Rank()) != fmt.Sprint("host", rank) {
			c.Fatalf("without %v, rank %d became rank %d of %d", without, rank, g.Rank(), g.Size())
		}
		groups = append(groups, g)
	}
	c.wantWorking(groups)
}

func TestShrinkDropsTheDeadWithoutAMajority(t *testing.T) {
	for _, dead := range [][]int{{}, {0}, {5}, {0, 1, 3, 4, 6, 7}, {0, 1, 2, 4, 5, 7}} {
		simulate(t, 9, func(c *cluster) {
			c.join(nil)
			for _, rank := range dead {
				c.hosts[rank].Kill()
			}
			if err := errors.Join(c.shrink(dead, nil)...); err != nil {
				c.Fatal(err)
			}
			c.wantSurvivors(dead...)
		})
	}
}

// Each survivor has seen four of the deaths, and then turns only to the other two.
func TestSurvivorsPoolTheDeathsThatTheySaw(t *testing.T) {
	simulate(t, 9, func(c *cluster) {
		c.join(nil)
		dead := []int{0, 1, 3, 4, 6, 7}
		for _, rank := range dead {
			c.hosts[rank].Kill()
		}
		time.Sleep(time.Second)
		if err := errors.Join(c.shrink(dead, nil)...); err != nil {
			c.Fatal(err)
		}
		c.wantSurvivors(dead...)
	})
}

func TestDeathsThatNoSurvivorSawMustBeListed(t *testing.T) {
	simulate(t, 9, func(c *cluster) {
		c.join(nil)
		dead := []int{0, 1, 2, 3, 4, 5, 6, 7}
		for _, rank := range dead {
			c.hosts[rank].Kill()
		}
		c.wantText(c.shrink(dead, nil)[8], "no majority", "list them")
		c.shrink(dead, func(int) []int { return dead })
		c.wantSurvivors(dead...)
	})
}

func TestShrinkSurvivesASecondDeath(t *testing.T) {
	for seed := range seeds(30) {
		rng := rand.New(rand.NewPCG(seed, 0))
		size := 3 + rng.IntN(20)
		simulate(t, size, func(c *cluster) {
			c.join(nil)
			dead := rng.Perm(size)[:2]
			c.hosts[dead[0]].Kill()
			delays := rng.Perm(size)
			killer := time.AfterFunc(time.Duration(rng.IntN(size))*50*time.Millisecond, c.hosts[dead[1]].Kill)
			errs := c.shrink(dead[:1], func(rank int) []int {
				time.Sleep(time.Duration(delays[rank]) * 50 * time.Millisecond)
				return nil
			})
			killer.Stop()
			c.hosts[dead[1]].Kill()
			errs[dead[1]] = nil
			if errors.Join(errs...) != nil {
				c.Fatalf("seed %d: %v", seed, errors.Join(errs...))
			}
			// A rank that died after doing its part takes one more round.
			if err := errors.Join(c.shrink(dead, nil)...); err != nil {
				c.Fatalf("seed %d: %v", seed, err)
			}
			c.wantSurvivors(dead...)
		})
	}
}

func TestOnlyAMajorityDropsTheUnreachable(t *testing.T) {
	simulate(t, 7, func(c *cluster) {
		c.join(nil)
		minority := []int{0, 1, 2}
		c.isolate(minority...)
		errs := c.shrink(nil, nil)
		for _, rank := range minority {
			c.wantText(errs[rank], "no majority")
		}
		c.net.Cut(nil)
		time.Sleep(time.Minute)
		c.wantSurvivors(minority...)
	})
}

func TestListingSettlesAnEvenSplit(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		c.join(nil)
		c.isolate(0, 1)
		for _, err := range c.shrink(nil, nil) {
			c.wantText(err, "no majority")
		}
		c.shrink([]int{0, 1}, func(int) []int { return []int{0, 1} })
		c.wantSurvivors(0, 1)
	})
}

func TestRankThatComesBackCannotFormItsOwnGroup(t *testing.T) {
	simulate(t, 4, func(c *cluster) {
		c.join(nil)
		c.isolate(2)
		c.shrink([]int{2}, nil)
		time.Sleep(time.Minute)
		c.net.Cut(nil)
		time.Sleep(5 * time.Second)
		if _, err := c.groups[2].Shrink(c.Context(), nil); !errors.Is(err, agree.ErrExcluded) {
			c.Errorf("got %v", err)
		}
		c.wantSurvivors(2)
	})
}

func TestListsAreMergedAndTheListedAreTold(t *testing.T) {
	simulate(t, 8, func(c *cluster) {
		c.join(nil)
		errs := c.shrink(nil, func(rank int) []int { return map[int][]int{1: {0}, 4: {4}, 7: {5}}[rank] })
		for _, rank := range []int{0, 4, 5} {
			if !errors.Is(errs[rank], agree.ErrExcluded) {
				c.Errorf("rank %d: %v", rank, errs[rank])
			}
		}
		c.wantSurvivors(0, 4, 5)
	})
}

func TestMinorityThatTriesAgainCannotFormItsOwnGroup(t *testing.T) {
	for _, minority := range [][]int{{0}, {4}, {1, 3}} {
		simulate(t, 5, func(c *cluster) {
			c.join(nil)
			c.isolate(minority...)
			c.shrink(nil, nil)
			c.net.Cut(nil)
			time.Sleep(time.Minute)
			testrank.Each(len(minority), func(i int) {
				if _, err := c.groups[minority[i]].Shrink(c.Context(), nil); !errors.Is(err, agree.ErrExcluded) {
					c.Errorf("rank %d of %v: got %v", minority[i], minority, err)
				}
			})
			c.wantSurvivors(minority...)
		})
	}
}
