package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func TestARankWithAnotherPlanStopsTheJob(t *testing.T) {
	const size, odd = 3, 2
	ctx, cancel := context.WithTimeout(t.Context(), testrank.Timeout)
	defer cancel()
	store := new(testrank.Store)
	testrank.Each(size, func(rank int) {
		cfg := control.Config{Rank: rank, Size: size, Addr: "127.0.0.1:1", Store: store, Log: slog.New(slog.DiscardHandler)}
		err := cfg.Complete()
		group, joinErr := control.Join(ctx, cfg)
		if err := errors.Join(err, joinErr); err != nil {
			t.Error(err)
			return
		}
		defer group.Close()
		ranks := []plan.RankInfo{{Host: 0}, {Host: 1}, {Host: 2}}
		if rank == odd {
			ranks[1].NetMBs = 100
		}
		_, err = comparePlans(ctx, group, plan.New(ranks, plan.Options{}), notGrowing)
		if err == nil && rank != odd {
			_, err = group.Exchange(ctx, nil)
		}
		if !strings.Contains(fmt.Sprint(err), "its plan differs from that of rank 0") {
			t.Errorf("rank %d: %v", rank, err)
		}
	})
}
