package weft_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testjob"
)

// Workers carry the messages and do the sums of every collective, and change no bit.
func TestWorkers(t *testing.T) {
	const count = 300_007
	for name, tc := range map[string]struct{ ranks, perHost int }{"loopback": {3, 3}, "two hosts": {4, 2}} {
		t.Run(name, func(t *testing.T) {
			var log testenv.Log
			averageWith := func(workers int, first testjob.Body) (average []float32) {
				job(t, tc.ranks, func(ctx context.Context, c *weft.Comm) error {
					buf := noise(c.Rank(), count)
					err := errors.Join(first(ctx, c), weft.AllReduce(ctx, c, buf, buf, weft.Avg))
					if c.Rank() == 0 {
						average = buf
					}
					return err
				}, func(cfg *weft.Config) {
					cfg.Workers = workers
					cfg.Log = slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
					cfg.HostID = fmt.Sprint("host", cfg.Rank/tc.perHost)
					if tc.perHost == tc.ranks {
						cfg.Transports = []string{"socket"}
					}
				})
				return average
			}
			alone := averageWith(1, trials())
			if strings.Contains(log.String(), "workers=true") {
				t.Error("a job with Workers 1 has workers")
			}
			shared := averageWith(3, func(ctx context.Context, c *weft.Comm) error {
				buf := make([]float32, count)
				for waiting := []int32{1}; waiting[0] > 0; { // lanes are made in the background
					if strings.Count(log.String(), "workers=3") >= tc.ranks {
						waiting[0] = 0
					}
					if err := errors.Join(weft.AllReduce(ctx, c, buf, buf, weft.Sum), weft.AllReduce(ctx, c, waiting, waiting, weft.Max)); err != nil {
						return err
					}
				}
				return trials(count, count)(ctx, c)
			})
			if !strings.Contains(log.String(), "workers=true") {
				t.Error("no program gave its sums to the workers")
			}
			if err := expect("the average", nil, shared, func(i int) float32 { return alone[i] }); err != nil {
				t.Error(err)
			}
		})
	}
}

// On one host, workers share the sums and copies of every collective, and change no bit.
func TestWorkersInARegion(t *testing.T) {
	const count = 700_001
	weft.ClaimCores(t, 16)
	running := func() int {
		var stacks strings.Builder
		_ = pprof.Lookup("goroutine").WriteTo(&stacks, 2) // a Builder cannot fail
		return strings.Count(stacks.String(), "workers.(*Worker).run")
	}
	for _, ranks := range []int{2, 3} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			resultsWith := func(threads int) (results []float32) {
				job(t, ranks, func(ctx context.Context, c *weft.Comm) error {
					plain := noise(c.Rank(), count)
					mapped, free, err := weft.Alloc[float32](c, count)
					if err != nil {
						return err
					}
					defer free.Close()
					copy(mapped, plain)
					err = errors.Join(trials(count, count)(ctx, c),
						weft.AllReduce(ctx, c, plain, plain, weft.Avg), weft.AllReduce(ctx, c, mapped, mapped, weft.Sum), c.Barrier(ctx))
					if c.Rank() == 0 {
						results = slices.Concat(plain, mapped)
						if got, want := running(), ranks*(threads-1); got != want {
							t.Errorf("with Workers %d, %d workers have started, want %d", threads, got, want)
						}
					}
					return errors.Join(err, c.Barrier(ctx))
				}, func(cfg *weft.Config) { cfg.Workers = threads })
				return results
			}
			alone, shared := resultsWith(1), resultsWith(3)
			if err := expect("the results", nil, shared, func(i int) float32 { return alone[i] }); err != nil {
				t.Error(err)
			}
			if left := running(); left > 0 {
				t.Errorf("%d workers outlive Close", left)
			}
		})
	}
}
