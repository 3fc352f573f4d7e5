//go:build linux && !nodlopen

package ib_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/bench"
	"github.com/weftccl/weft/transport/ib"
)

// These tests run whole jobs: each rank is a process that claims a host of its own.

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{
		"collectives": role(collectivesJob), "death": role(deathJob), "rail": role(railJob),
		"frozen": role(frozenJob), "rendezvous": role(rendezvousJob),
	})
}

func role(job testjob.Body) func() error {
	return testjob.Role(func(ctx context.Context, c *weft.Comm) error {
		err := job(ctx, c)
		fmt.Println("outcome:", err)
		return err
	}, func(cfg *weft.Config) {
		ports := strings.Fields(os.Getenv("WEFT_TEST_PORTS"))
		cfg.HostID = fmt.Sprint("host", cfg.Rank)
		cfg.IB.HCA = ports[cfg.Rank%len(ports)]
		cfg.Addr = cmp.Or(os.Getenv("WEFT_TEST_ADDR"), cfg.Addr)
	})
}

// run returns what the ranks wrote to standard error.
func run(t *testing.T, job string, ranks, survivors int, ports string, env ...string) string {
	stdout, stderr, err := testrank.Spawn(t, ranks, job, append(env, "WEFT_TEST_PORTS="+ports)...)
	if strings.Count(stdout, "outcome: <nil>") != survivors {
		t.Errorf("%v\n%s%s", err, stdout, stderr)
	}
	return stderr
}

func TestAdapterRunsEveryCollective(t *testing.T) {
	each, _ := ib.LivePorts(t)
	ports := each[0].HCA
	if ib.InGuest() {
		ports += " " + each[len(each)-1].HCA
	}
	run(t, "collectives", 3, 3, ports)
}

func TestGuestDeadRankIsNamed(t *testing.T) {
	ib.Guest(t, 3)
	run(t, "death", 3, 2, "rxe0 rxe1 rxe2")
}

func TestGuestJobMovesToSocketsAndBack(t *testing.T) {
	ib.Guest(t, 2)
	if warnings := run(t, "rail", 2, 2, "rxe0 rxe1"); !strings.Contains(warnings, "lost an RDMA path") {
		t.Errorf("no warning in: %s", warnings)
	}
}

// checkedAllReduce sums inputs in which element i of rank r is 1000*r + i.
func checkedAllReduce(ctx context.Context, c *weft.Comm, dst, src []int64) error {
	for i := range src {
		src[i] = int64(1000*c.Rank() + i)
	}
	clear(dst)
	if err := weft.AllReduce(ctx, c, dst, src, weft.Sum); err != nil {
		return err
	}
	for i, sum := range dst {
		if n := c.Size(); sum != int64(1000*n*(n-1)/2+n*i) {
			return fmt.Errorf("AllReduce: element %d is %d", i, sum)
		}
	}
	return nil
}

func collectivesJob(ctx context.Context, c *weft.Comm) error {
	every := &bench.Options{Collectives: []string{"all"}, Types: []string{"int64"}, Ops: []string{"sum"}, Sizes: []human.Size{72, 120_000}, Root: 1, Loops: 1}
	report := &bench.Report{W: os.Stdout} // its End fails if any element was wrong
	if err := errors.Join(bench.Run(ctx, c, every, report.Add), report.End()); err != nil {
		return err
	}
	const n = 50_000
	src, freeSrc, err := weft.Alloc[int64](c, n)
	if err != nil {
		return err
	}
	dst := make([]int64, n)
	freeDst, err := weft.Register(c, dst)
	if err != nil {
		return err
	}
	if err := errors.Join(checkedAllReduce(ctx, c, dst, src), freeSrc.Close(), freeDst.Close()); err != nil {
		return err
	}
	stats := c.Stats()
	if next := (c.Rank() + 1) % c.Size(); c.Transport(next) != "ib" || sentOverRDMA(stats) < 8*n {
		return fmt.Errorf("the data went by %q: %+v", c.Transport(next), stats.Peers)
	}
	var packets uint64
	for _, counters := range stats.DeviceCounters {
		packets += ib.PacketsReceived(counters)
	}
	if ib.InGuest() && packets < 8*n/4096 {
		return fmt.Errorf("the adapter's counters: %v", stats.DeviceCounters)
	}

	count := 1000
	if c.Rank() == 1 {
		count = n
	}
	err = weft.AllReduce(ctx, c, dst[:count], dst[:count], weft.Sum)
	if _, ok := errors.AsType[*weft.MismatchError](err); !ok {
		return errors.Join(errors.New("unequal counts gave no MismatchError"), err)
	}
	return nil
}

// sentOverRDMA leaves out what a connection has sent over its fallback.
func sentOverRDMA(stats weft.Stats) (sent uint64) {
	for _, peer := range stats.Peers {
		for _, d := range peer.Devices {
			for name := range stats.DeviceCounters {
				if strings.HasSuffix(name, d.Device) {
					sent += d.Sent
				}
			}
		}
	}
	return sent
}

func deathJob(ctx context.Context, c *weft.Comm) error {
	dst, src := make([]int64, 30_000), make([]int64, 30_000)
	err := checkedAllReduce(ctx, c, dst, src)
	if err == nil && c.Rank() == 1 {
		time.AfterFunc(100*time.Millisecond, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) })
	}
	for err == nil {
		err = checkedAllReduce(ctx, c, dst, src)
	}
	if dead, ok := errors.AsType[*weft.RankError](err); !ok || dead.Rank != 1 {
		return fmt.Errorf("rank 1 died, but: %w", err)
	}
	survivors, err := c.Shrink(ctx)
	if err != nil {
		return err
	}
	defer survivors.Close()
	if err := checkedAllReduce(ctx, survivors, dst, src); err != nil {
		return err
	}
	if name := survivors.Transport(1 - survivors.Rank()); name != "ib" {
		return fmt.Errorf("the survivors use %q", name)
	}
	return nil
}

func railJob(ctx context.Context, c *weft.Comm) error {
	dst, src := make([]int64, 30_000), make([]int64, 30_000)
	// until reduces until one call goes over RDMA, or not, as rank 0 sees it.
	until := func(overRDMA bool) error {
		for done := []int64{0}; done[0] == 0; {
			before := sentOverRDMA(c.Stats())
			if err := checkedAllReduce(ctx, c, dst, src); err != nil {
				return err
			}
			if (sentOverRDMA(c.Stats()) > before) == overRDMA {
				done[0] = 1
			}
			if err := weft.Broadcast(ctx, c, done, 0); err != nil {
				return err
			}
		}
		return nil
	}
	err := until(true)
	for _, state := range []string{"down", "up"} {
		changed := make(chan error, 1)
		if c.Rank() == 0 {
			go func() { changed <- exec.Command("ip", "link", "set", "rail1", state).Run() }()
		} else {
			changed <- nil
		}
		err = errors.Join(err, until(state == "up"), <-changed)
	}
	return err
}
