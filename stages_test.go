package weft_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/weftccl/weft"
)

// placed puts rank i on host hosts[i], and the odd hosts in a rack of their own.
func placed(hosts ...int) setting {
	return func(c *weft.Config) {
		c.HostID = fmt.Sprint("host", hosts[c.Rank])
		c.Location = fmt.Sprint("rack", hosts[c.Rank]%2)
	}
}

// ranBy checks that each of the collectives has run, and only ever by an algorithm.
func ranBy(c *weft.Comm, algorithm string, collectives ...string) (err error) {
	for _, collective := range collectives {
		if ran := c.Stats().Algorithms[collective]; len(ran) != 1 || ran[algorithm] == 0 {
			err = errors.Join(err, fmt.Errorf("%s ran %v, want only %s", collective, ran, algorithm))
		}
	}
	return err
}

// The longest count takes several tiles, of which the last is short.
func TestStagesOverHostsAndRacks(t *testing.T) {
	for name, collectives := range map[string][]string{
		"host-ring":     {"AllReduce", "ReduceScatter", "AllGather", "Reduce", "Broadcast"},
		"host-halving":  {"AllReduce", "ReduceScatter", "Reduce"},
		"host-doubling": {"AllReduce", "AllGather", "Broadcast", "Barrier"},
		"host-tree":     {"AllReduce", "Reduce", "Broadcast", "Gather", "Scatter"},
		"host-direct":   {"AllToAll", "Gather", "Scatter"},
	} {
		t.Run(name, func(t *testing.T) {
			job(t, 7, func(ctx context.Context, c *weft.Comm) error {
				return errors.Join(trials(0, 1, 333, 5003, 120_007)(ctx, c), averages(ctx, c), ranBy(c, name, collectives...))
			}, placed(2, 0, 1, 0, 3, 2, 0), algo(name))
		})
	}
}

func TestLargeCallsBetweenHostsRunInStagesUnasked(t *testing.T) {
	job(t, 6, func(ctx context.Context, c *weft.Comm) error {
		err := trials(70_001)(ctx, c)
		for _, collective := range []string{"AllReduce", "ReduceScatter", "AllGather", "Reduce", "Broadcast"} {
			ran := c.Stats().Algorithms[collective]
			if len(ran) != 1 || ran["host-ring"]+ran["host-halving"]+ran["host-doubling"]+ran["host-tree"] != 1 {
				err = errors.Join(err, fmt.Errorf("%s ran %v", collective, ran))
			}
		}
		return err
	}, placed(0, 1, 2, 0, 1, 0))
}

func TestReproducibleSumsPassAlongTheHosts(t *testing.T) {
	const n, count = 6, 100_003
	inputs := filled(n, func(rank int) []float32 { return noise(rank, n*count) })
	want := func(i int) (sum float32) {
		for _, input := range inputs {
			sum += input[i]
		}
		return sum
	}
	job(t, n, func(ctx context.Context, c *weft.Comm) error {
		dst, src := make([]float32, count), inputs[c.Rank()]
		err := expect("AllReduce", weft.AllReduce(ctx, c, dst, src[:count], weft.Sum), dst, want)
		own := func(i int) float32 { return want(c.Rank()*count + i) }
		err = errors.Join(err, expect("ReduceScatter", weft.ReduceScatter(ctx, c, dst, src, weft.Sum), dst, own))
		reduced := weft.Reduce(ctx, c, dst, src[:count], weft.Sum, 3)
		if c.Rank() != 3 {
			dst = nil
		}
		err = errors.Join(err, expect("Reduce", reduced, dst, want), ranBy(c, "host-chain", "AllReduce", "ReduceScatter", "Reduce"))

		// Rounding at each host would lose the 1s.
		halves := filled(2*count, func(int) weft.BFloat16 { return weft.ToBFloat16([]float32{256, 1, 1, 0, 1, 1}[c.Rank()]) })
		summed := weft.AllReduce(ctx, c, halves, halves, weft.Sum)
		err = errors.Join(err, expect("BFloat16", summed, halves, func(int) weft.BFloat16 { return weft.ToBFloat16(260) }))
		bytes := filled(4*count, func(int) weft.Float8E4M3 { return weft.ToFloat8E4M3([]float32{16, 1, 1, 0, 1, 1}[c.Rank()]) })
		summed = weft.AllReduce(ctx, c, bytes, bytes, weft.Sum)
		return errors.Join(err, expect("Float8E4M3", summed, bytes, func(int) weft.Float8E4M3 { return weft.ToFloat8E4M3(20) }))
	}, placed(0, 0, 1, 2, 2, 2), reproducible)
}
