//go:build linux && (amd64 || arm64) && !nodlopen

package ncclnet_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/bench"
	"github.com/weftccl/weft/transport/ncclnet"
)

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"rank": testjob.Role(func(ctx context.Context, c *weft.Comm) error {
		fmt.Println(describe(playRank(ctx, c, os.Getenv("FAULT"))))
		return nil
	}, func(cfg *weft.Config) { cfg.HostID = fmt.Sprint("host", cfg.Rank) })})
}

func describe(err error) string {
	if guilty, ok := errors.AsType[*weft.RankError](err); ok {
		return fmt.Sprint("outcome: blames ", guilty.Rank)
	}
	if _, ok := errors.AsType[*weft.MismatchError](err); ok {
		return "outcome: mismatch"
	}
	return fmt.Sprint("outcome: ", err)
}

// playRank checks sums through the plugin. Then rank 1 commits the fault.
func playRank(ctx context.Context, c *weft.Comm, fault string) error {
	sums := &bench.Options{Collectives: []string{"allreduce"}, Types: []string{"int32"}, Ops: []string{"sum"}, Sizes: []human.Size{4, 4000, 2_800_004}, Loops: 1, InPlace: true}
	report := &bench.Report{W: os.Stdout} // its End fails if any element was wrong
	if err := errors.Join(bench.Run(ctx, c, sums, report.Add), report.End()); err != nil {
		return err
	}
	if used := c.Transport((c.Rank() + 1) % c.Size()); used != "ncclnet" {
		return fmt.Errorf("the transport is %q", used)
	}
	x, op := make([]int32, 100_000), weft.Sum
	if c.Rank() == 1 {
		switch fault {
		case "count":
			x = x[:10]
		case "op":
			op = weft.Max
		case "kill":
			_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
	}
	return weft.AllReduce(ctx, c, x, x, op)
}

func TestJobOverThePlugin(t *testing.T) {
	plugin := ncclnet.BuildStrict(t, "DEVICES=2")
	for fault, want := range map[string][]string{
		"none":  slices.Repeat([]string{"<nil>"}, 3),
		"count": slices.Repeat([]string{"mismatch"}, 3),
		"op":    slices.Repeat([]string{"mismatch"}, 3),
		"kill":  slices.Repeat([]string{"blames 1"}, 2),
	} {
		t.Run(fault, func(t *testing.T) {
			stdout, stderr, err := testrank.Spawn(t, 3, "rank", "FAULT="+fault, "NCCL_NET_PLUGIN="+plugin)
			var got []string
			for line := range strings.Lines(stdout) {
				if _, outcome, ok := strings.Cut(line, "outcome: "); ok {
					got = append(got, strings.TrimSpace(outcome))
				}
			}
			if !slices.Equal(got, want) {
				t.Errorf("got %q (%v), want %q\n%s", got, err, want, stderr)
			}
		})
	}
}
