//go:build linux && (amd64 || arm64) && !nodlopen

package ncclnet_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/tools/spawn"
	"github.com/weftccl/weft/transport/ncclnet"
)

const faultVariable = "NCCLNET_TEST_FAULT"

func TestMain(m *testing.M) {
	if fault := os.Getenv(faultVariable); fault != "" {
		fmt.Println(describe(playRank(fault)))
		return
	}
	m.Run()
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
func playRank(fault string) error {
	ctx := context.Background()
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	cfg.HostID = fmt.Sprint("host", cfg.Rank)
	c, err := weft.Join(ctx, cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	for _, count := range []int{1, 1000, 700_001} {
		x := make([]int32, count)
		for i := range x {
			x[i] = int32(i + c.Rank())
		}
		if err := weft.AllReduce(ctx, c, x, x, weft.Sum); err != nil {
			return err
		}
		for i, sum := range x {
			if want := int32(3*i + 3); sum != want {
				return fmt.Errorf("element %d of %d is %d, want %d", i, count, sum, want)
			}
		}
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
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			var out bytes.Buffer
			err := spawn.Job{
				Command: []string{os.Args[0]}, Ranks: 3, KeepGoing: true, Stdout: &out, Stderr: t.Output(),
				Env: append(os.Environ(), faultVariable+"="+fault, "NCCL_NET_PLUGIN="+plugin),
			}.Run(ctx)
			var got []string
			for line := range strings.Lines(out.String()) {
				if _, outcome, ok := strings.Cut(line, "outcome: "); ok {
					got = append(got, strings.TrimSpace(outcome))
				}
			}
			if !slices.Equal(got, want) {
				t.Errorf("got %q (%v), want %q", got, err, want)
			}
		})
	}
}
