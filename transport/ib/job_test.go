//go:build linux && !nodlopen

package ib_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/tools/spawn"
	"github.com/weftccl/weft/transport/ib"
)

// These tests run whole jobs: each rank is a process that claims a host of its own.

var jobs = map[string]func(context.Context, *weft.Comm) error{
	"collectives": collectivesJob,
	"death":       deathJob,
	"rail":        railJob,
	"frozen":      frozenJob,
	"rendezvous":  rendezvousJob,
}

func TestMain(m *testing.M) {
	if job := jobs[os.Getenv("WEFT_TEST_JOB")]; job == nil {
		m.Run()
	} else if err := runRank(job); err != nil {
		log.Fatal(err)
	}
}

func runRank(job func(context.Context, *weft.Comm) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	ports := strings.Fields(os.Getenv("WEFT_TEST_PORTS"))
	cfg.HostID, cfg.IB.HCA = fmt.Sprint("host", cfg.Rank), ports[cfg.Rank%len(ports)]
	cfg.Addr = cmp.Or(os.Getenv("WEFT_TEST_ADDR"), cfg.Addr)
	c, err := weft.Join(ctx, cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	if err := job(ctx, c); err != nil {
		return err
	}
	fmt.Println("rank passed")
	return nil
}

// run returns what the ranks wrote to standard error.
func run(t *testing.T, job string, ranks, survivors int, ports string, env ...string) string {
	var stdout, stderr bytes.Buffer
	err := spawn.Job{
		Command: []string{os.Args[0]}, Ranks: ranks, KeepGoing: true, Stdout: &stdout, Stderr: &stderr,
		Env: append(env, "WEFT_TEST_JOB="+job, "WEFT_TEST_PORTS="+ports),
	}.Run(t.Context())
	if strings.Count(stdout.String(), "rank passed") != survivors {
		t.Errorf("%v\n%s%s", err, &stdout, &stderr)
	}
	return stderr.String()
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

// values returns blocks of n, where element i of block b is f(b) + i.
func values(blocks, n int, f func(block int) int) []int64 {
	all := make([]int64, blocks*n)
	for i := range all {
		all[i] = int64(f(i/n) + i%n)
	}
	return all
}

// sum is what adding up element i of rank r's input, 1000*r + i, must give.
func sum(size, from, n int) []int64 {
	all := make([]int64, n)
	for i := range all {
		all[i] = int64(1000*size*(size-1)/2 + size*(from+i))
	}
	return all
}

func input(rank, n int) []int64 { return values(1, n, func(int) int { return 1000 * rank }) }

func checkedAllReduce(ctx context.Context, c *weft.Comm, dst, src []int64) error {
	copy(src, input(c.Rank(), len(src)))
	clear(dst)
	if err := weft.AllReduce(ctx, c, dst, src, weft.Sum); err != nil {
		return err
	}
	if !slices.Equal(dst, sum(c.Size(), 0, len(dst))) {
		return errors.New("AllReduce: wrong sum")
	}
	return nil
}

func everyCollective(ctx context.Context, c *weft.Comm, n int) error {
	rank, size := c.Rank(), c.Size()
	const root = 1
	mine, byRank := input(rank, n), values(size, n, func(b int) int { return 1000 * b })
	outgoing := values(size, n, func(to int) int { return 100*rank + to })
	incoming := values(size, n, func(from int) int { return 100*from + rank })
	blocks := func(all []int64) [][]int64 { return slices.Collect(slices.Chunk(all, n)) }
	for _, call := range []struct {
		name   string
		want   []int64
		atRoot bool
		run    func(dst []int64) error
	}{
		{"AllReduce", sum(size, 0, n), false, func(dst []int64) error { return weft.AllReduce(ctx, c, dst, mine, weft.Sum) }},
		{"Reduce", sum(size, 0, n), true, func(dst []int64) error { return weft.Reduce(ctx, c, dst, mine, weft.Sum, root) }},
		{"ReduceScatter", sum(size, rank*n, n), false, func(dst []int64) error {
			return weft.ReduceScatter(ctx, c, dst, input(rank, size*n), weft.Sum)
		}},
		{"AllGather", byRank, false, func(dst []int64) error { return weft.AllGather(ctx, c, dst, mine) }},
		{"Gather", byRank, true, func(dst []int64) error { return weft.Gather(ctx, c, dst, mine, root) }},
		{"Scatter", mine, false, func(dst []int64) error { return weft.Scatter(ctx, c, dst, byRank, root) }},
		{"AllToAll", incoming, false, func(dst []int64) error { return weft.AllToAll(ctx, c, dst, outgoing) }},
		{"AllToAllV", incoming, false, func(dst []int64) error { return weft.AllToAllV(ctx, c, blocks(dst), blocks(outgoing)) }},
		{"Broadcast", input(root, n), false, func(dst []int64) error {
			copy(dst, mine)
			return weft.Broadcast(ctx, c, dst, root)
		}},
		{"Send and Recv", input((rank+size-1)%size, n), false, func(dst []int64) error {
			send := weft.StartSend(ctx, c, mine, (rank+1)%size)
			return errors.Join(weft.Recv(ctx, c, dst, (rank+size-1)%size), send.Wait())
		}},
		{"Barrier", nil, false, func([]int64) error { return c.Barrier(ctx) }},
	} {
		dst := make([]int64, len(call.want))
		if err := call.run(dst); err != nil {
			return fmt.Errorf("%s of %d: %w", call.name, n, err)
		}
		if (!call.atRoot || rank == root) && !slices.Equal(dst, call.want) {
			return fmt.Errorf("%s of %d: wrong result", call.name, n)
		}
	}
	return nil
}

func collectivesJob(ctx context.Context, c *weft.Comm) error {
	for _, n := range []int{3, 9000} {
		if err := everyCollective(ctx, c, n); err != nil {
			return err
		}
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
