package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/tools/spawn"
)

type usage struct{ descriptors, goroutines, segments int }

func currentUsage(t *testing.T) usage {
	fds, err := os.ReadDir("/proc/self/fd")
	maps, mapsErr := os.ReadFile("/proc/self/maps")
	if err := errors.Join(err, mapsErr); err != nil {
		t.Fatal(err)
	}
	return usage{len(fds), runtime.NumGoroutine(), strings.Count(string(maps), "memfd:")}
}

func TestJoinAndCloseLeakNothing(t *testing.T) {
	port, err := spawn.ReservePort()
	if err != nil {
		t.Fatal(err)
	}
	defer port.Close()
	sameAddress := func(c *weft.Config) { c.Store, c.Addr = nil, fmt.Sprint("127.0.0.1:", port.Number) }
	cycle := func(path setting) {
		job(t, 3, func(ctx context.Context, c *weft.Comm) error {
			buf, free, err := weft.Alloc[int](c, 2)
			if err != nil {
				return err
			}
			child, err := c.Split(ctx, 0, 0)
			return errors.Join(err, weft.StartAllReduce(ctx, child, buf, buf, weft.Sum).Wait(), child.Close(),
				weft.Send(ctx, c, buf, (c.Rank()+1)%3), weft.Recv(ctx, c, buf, (c.Rank()+2)%3), free.Close())
		}, path, sameAddress)
	}
	cycle(paths[0].set)
	before, cycles := currentUsage(t), 200
	if testing.Short() {
		cycles = 9
	}
	for i := 0; i < cycles && !t.Failed(); i++ {
		cycle(paths[i%len(paths)].set)
	}
	// A goroutine that has signalled its end may still be returning.
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(time.Millisecond) {
		after := currentUsage(t)
		if after.descriptors <= before.descriptors && after.goroutines <= before.goroutines && after.segments == 0 {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("from %+v to %+v", before, after)
		}
	}
}

const scenarioVariable = "WEFTTEST_SCENARIO"

// scenarios run as the ranks of a job of real processes.
var scenarios = map[string]func(context.Context, *weft.Comm) error{
	"collectives": trials(0, 1, 1037, 300_007),
	"allocations": noAllocations,
	"late":        lateRankCostsNoCore,
}

func TestMain(m *testing.M) {
	scenario := scenarios[os.Getenv(scenarioVariable)]
	if scenario == nil {
		os.Exit(m.Run())
	}
	if err := runScenario(scenario); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runScenario(scenario func(context.Context, *weft.Comm) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	c, err := weft.Join(ctx, cfg)
	if err != nil {
		return err
	}
	return errors.Join(scenario(ctx, c), c.Close())
}

func processes(t *testing.T, n int, scenario string, env ...string) {
	for _, transport := range []string{"shm", "socket"} {
		t.Run(transport, func(t *testing.T) {
			var output strings.Builder
			job := spawn.Job{
				Command: []string{os.Args[0]}, Ranks: n, Stdout: &output, Stderr: &output,
				Env: append([]string{scenarioVariable + "=" + scenario, "WEFT_TRANSPORT=" + transport}, env...),
			}
			if err := job.Run(t.Context()); err != nil || output.Len() > 0 {
				t.Errorf("%v\n%s", err, &output)
			}
		})
	}
}

func TestRealProcesses(t *testing.T) { processes(t, 5, "collectives") }

func TestOneThreadEach(t *testing.T) { processes(t, 3, "collectives", "GOMAXPROCS=1") }

func TestBlockingCallsAllocateNothing(t *testing.T) {
	if testing.Short() {
		t.Skip("the race detector allocates")
	}
	processes(t, 3, "allocations")
}

func TestLateRankCostsNoCore(t *testing.T) { processes(t, 2, "late") }

func noAllocations(ctx context.Context, c *weft.Comm) error {
	n, me := c.Size(), c.Rank()
	for _, count := range []int{2, 200_000} {
		one, all, more := make([]float32, count), make([]float32, n*count), make([]float32, n*count)
		split := func(s []float32) [][]float32 { return filled(n, func(i int) []float32 { return s[i*count:][:count] }) }
		dst, src := split(all), split(more)
		var err error
		round := func() {
			var pair error
			switch me {
			case 0:
				pair = weft.Send(ctx, c, one, 1)
			case 1:
				pair = weft.Recv(ctx, c, one, 0)
			}
			err = errors.Join(err, pair, c.Barrier(ctx),
				weft.AllReduce(ctx, c, all, more, weft.Avg), weft.Reduce(ctx, c, one, one, weft.Sum, 1),
				weft.ReduceScatter(ctx, c, one, all, weft.Max), weft.AllGather(ctx, c, all, one),
				weft.AllToAll(ctx, c, all, more), weft.AllToAllV(ctx, c, dst, src), weft.Broadcast(ctx, c, one, 2),
				weft.Gather(ctx, c, all, one, 0), weft.Scatter(ctx, c, one, all, 0))
		}
		// The count is the whole process's, and heartbeats allocate now and then. An
		// allocation in a call would show in every batch.
		allocations := math.Inf(1)
		for range 20 {
			allocations = min(allocations, testing.AllocsPerRun(2, round))
		}
		if err != nil || allocations > 0 {
			return errors.Join(err, fmt.Errorf("%v allocations for one of each call on %d elements", allocations, count))
		}
	}
	return nil
}

func lateRankCostsNoCore(ctx context.Context, c *weft.Comm) error {
	const late = time.Second
	used := func() time.Duration {
		var r syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &r) // cannot fail for RUSAGE_SELF
		return time.Duration(r.Utime.Nano() + r.Stime.Nano())
	}
	if err := c.Barrier(ctx); err != nil {
		return err
	}
	if c.Rank() == 1 {
		time.Sleep(late)
	}
	before := used()
	if err := c.Barrier(ctx); err != nil {
		return err
	}
	if spent := used() - before; spent > late/4 {
		return fmt.Errorf("waiting %v took %v of processor time", late, spent)
	}
	return nil
}
