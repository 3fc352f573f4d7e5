package main

import (
	"maps"
	"math"
	"slices"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/tools/bench"
)

// A table is the cells of one transport and rank count.
type table struct {
	Against     rivalry      `json:"against"`
	Transport   string       `json:"transport"`
	Ranks       int          `json:"ranks"`
	Type        string       `json:"type"`
	Rewrite     bool         `json:"rewrite,omitempty"`   // the inputs, before each call
	Protected   bool         `json:"protected,omitempty"` // weft encrypts, as between hosts
	Rounds      int          `json:"rounds"`
	Collectives []string     `json:"collectives"`
	Sizes       []human.Size `json:"sizes"`
	Cells       []*cell      `json:"cells"`
	Failures    []string     `json:"failures,omitempty"`

	Distances map[string][]distance `json:"distances,omitempty"` // for each contender and round
	at        distance              // of all the times that are left
}

// A cell holds microseconds a call for each round, with 0 for a round sat out.
type cell struct {
	Collective  string               `json:"collective"`
	Size        human.Size           `json:"size"`
	Weft        []float64            `json:"weft"`
	Rivals      map[string][]float64 `json:"rivals"`
	Checksummed []float64            `json:"checksummed,omitempty"` // weft with WEFT_ENCRYPT=off, in a protected table
	CPU         map[string][]float64 `json:"cpu,omitempty"`         // a rank's processor time, by contender
	Limit       []float64            `json:"limit,omitempty"`

	retired map[string]bool
}

// timing is the microseconds of one call: on the clock, and of a rank's processor time.
type timing struct{ clock, cpu float64 }

func (c *cell) record(name string, round int, took timing) {
	c.CPU[name] = append(c.CPU[name], took.cpu)
	switch name {
	case "weft":
		c.Weft = append(c.Weft, took.clock)
	case checksummed:
		c.Checksummed = append(c.Checksummed, took.clock)
	default:
		missed := make([]float64, round-len(c.Rivals[name]))
		c.Rivals[name] = slices.Concat(c.Rivals[name], missed, []float64{took.clock})
	}
}

// retire takes out of the later rounds the rivals that have never come near
// the leader. The first margin is wide where one run can differ threefold from
// the next, as the cores' distance changes under a hypervisor.
func (c *cell) retire(round int) {
	margins := []float64{3, 1.4, 1.15}
	if c.Size >= 16*mib {
		margins = []float64{1.35, 1.15, 1.05}
	}
	leader := math.Inf(1)
	for name, times := range c.Rivals {
		if !c.retired[name] {
			leader = min(leader, median(times))
		}
	}
	for name, times := range c.Rivals {
		if least(times) > leader*margins[min(round, len(margins)-1)] {
			c.retired[name] = true
		}
	}
}

// best returns the rival nearest to weft, of those that ran the longest, and
// the median over the rounds of its time over weft's.
func (c *cell) best() (rival string, ratio float64) {
	longest := 0
	for _, name := range slices.Sorted(maps.Keys(c.Rivals)) {
		times := c.Rivals[name]
		var ratios []float64
		for round := range min(len(times), len(c.Weft)) {
			if c.Weft[round] > 0 {
				ratios = append(ratios, times[round]/c.Weft[round])
			}
		}
		if r := median(ratios); r > 0 && (len(times) > longest || len(times) == longest && r < ratio) {
			rival, ratio = name, r
			longest = len(times)
		}
	}
	return rival, ratio
}

func (c *cell) ratio() float64 {
	_, ratio := c.best()
	return ratio
}

// ofRounds applies a statistic to the rounds that were run. It is 0 if none was.
func ofRounds(times []float64, statistic func([]float64) float64) float64 {
	ran := slices.DeleteFunc(slices.Clone(times), func(t float64) bool { return t == 0 })
	if len(ran) == 0 {
		return 0
	}
	return statistic(ran)
}

func least(times []float64) float64  { return ofRounds(times, slices.Min) }
func median(times []float64) float64 { return ofRounds(times, bench.Median) }

// row returns the cells of one collective.
func (t *table) row(collective string) []*cell {
	return slices.DeleteFunc(slices.Clone(t.Cells), func(c *cell) bool { return c.Collective != collective })
}

// meanRatio is the geometric mean, and 0 if a cell has no ratio.
func meanRatio(cells []*cell) float64 {
	sum := 0.0
	for _, c := range cells {
		sum += math.Log(c.ratio())
	}
	return math.Exp(sum / float64(len(cells)))
}
