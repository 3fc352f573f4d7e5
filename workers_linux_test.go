package weft_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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
					cfg.SocketWorkers = workers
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
				t.Error("a job with SocketWorkers 1 has workers")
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
