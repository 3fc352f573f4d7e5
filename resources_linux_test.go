package weft_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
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
	addr := testrank.Addr(t)
	sameAddress := func(c *weft.Config) { c.Store, c.Addr = nil, addr }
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
	before, cycles := currentUsage(t), 100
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

// All the ranks of a region wait for one that is late, but few connect to it to ask why.
func TestALateRankIsNotAskedByEveryRankOfItsHost(t *testing.T) {
	if testing.Short() {
		t.Skip("not a short test")
	}
	const ranks = 48
	var before, after usage
	job(t, ranks, func(ctx context.Context, c *weft.Comm) error {
		time.Sleep(500 * time.Millisecond) // the neighbours finish connecting
		err := c.Barrier(ctx)
		if c.Rank() == 0 {
			before = currentUsage(t)
			time.Sleep(time.Second)
			after = currentUsage(t)
		}
		return errors.Join(err, weft.AllReduce(ctx, c, []int{0}, []int{1}, weft.Sum))
	}, func(cfg *weft.Config) { cfg.Algo = "shared" })
	// A rank parks on one descriptor, and a connection has two ends.
	if connections := (after.descriptors - before.descriptors - ranks) / 2; connections > ranks*2/3 {
		t.Errorf("the wait made %d connections", connections)
	}
}

// A rank that waits alone asks, however many share its region.
func TestALoneWaiterAmongManyFindsAMismatch(t *testing.T) {
	const ranks, odd, oddRoot = 24, 3, 5
	found := make(chan struct{})
	job(t, ranks, func(ctx context.Context, c *weft.Comm) error {
		all := make([]int, ranks)
		switch c.Rank() {
		case 0:
			err := weft.Gather(ctx, c, all, []int{1}, 0)
			close(found)
			if !errors.As(err, new(*weft.MismatchError)) {
				return fmt.Errorf("the root got %q", fmt.Sprint(err))
			}
		case odd, oddRoot: // these two agree, and then make no call
			_ = weft.Broadcast(ctx, c, all, oddRoot) // only the root must know
		default:
			_ = weft.Gather(ctx, c, nil, []int{1}, 0) // likewise
		}
		<-found
		c.Abort(nil)
		return nil
	}, func(cfg *weft.Config) { cfg.Algo, cfg.Timeout = "shared", time.Hour })
}

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{
		"collectives": testjob.Role(trials(0, 1, 1037, 300_007)),
		"allocations": testjob.Role(noAllocations),
		"exhaust":     testjob.Role(exhaust),
		"reallocate":  testjob.Role(reallocate),
		"outgrow":     testjob.Role(outgrow),
		"late":        testjob.Role(waitingRankParks),
		"send last":   sendLast,
	})
}

func processes(t *testing.T, n int, role string, env ...string) {
	for _, transport := range []string{"shm", "socket"} {
		t.Run(transport, func(t *testing.T) {
			if stdout, stderr, err := testrank.Spawn(t, n, role, append(env, "WEFT_TRANSPORT="+transport)...); err != nil || stdout+stderr != "" {
				t.Errorf("%v\n%s%s", err, stdout, stderr)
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

func TestAnAllocationInACallWouldBeFound(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	var kept any
	if stack := allocatingStack(func() { kept = errors.New("new") }); !strings.Contains(stack, "errors.New") {
		t.Errorf("%v is put down to %q", kept, stack)
	}
}

func TestWaitingRankParks(t *testing.T) { processes(t, 2, "late") }

func noAllocations(ctx context.Context, c *weft.Comm) error {
	n, me := c.Size(), c.Rank()
	for _, count := range []int{2, 200_000} {
		one := make([]float32, count)
		all, more := make([]float32, n*count), make([]float32, n*count)
		split := func(s []float32) [][]float32 { return filled(n, func(i int) []float32 { return s[i*count:][:count] }) }
		dst, src := split(all), split(more)
		uneven := filled(n, func(i int) []float32 { return dst[i][:count*i/n] })
		own := one[:len(uneven[me])]
		batch := []weft.Call{sum(all[:1]), sum(all[1:2]), sum(more)}
		var err error
		round := func() {
			var pair error
			switch me {
			case 0:
				pair = errors.Join(weft.Send(ctx, c, one, 1), weft.SendTagged(ctx, c, one, 1, 7))
			case 1:
				pair = weft.Recv(ctx, c, one, 0)
				_, tagged := weft.RecvTagged(ctx, c, one, weft.AnyRank, 7)
				pair = errors.Join(pair, tagged)
			}
			err = errors.Join(err, pair, c.Barrier(ctx),
				weft.AllReduce(ctx, c, all, more, weft.Avg), weft.Reduce(ctx, c, one, one, weft.Sum, 1),
				weft.ReduceScatter(ctx, c, one, all, weft.Max), weft.AllGather(ctx, c, all, one),
				weft.AllToAll(ctx, c, all, more), weft.AllToAllV(ctx, c, dst, src), weft.Broadcast(ctx, c, one, 2),
				weft.Gather(ctx, c, all, one, 0), weft.Scatter(ctx, c, one, all, 0),
				weft.AllGatherV(ctx, c, uneven, own), weft.ReduceScatterV(ctx, c, own, uneven, weft.Sum),
				weft.GatherV(ctx, c, uneven, own, 1), weft.ScatterV(ctx, c, own, uneven, 2),
				c.DoBatch(ctx, batch), weft.AllReduceScaled(ctx, c, all, more, 0.5))
		}
		if stack := allocatingStack(round); err != nil || stack != "" {
			return errors.Join(err, fmt.Errorf("calls on %d elements keep allocating at:\n%s", count, stack))
		}
	}
	return nil
}

// allocatingStack returns a place that allocates in most runs of round, if there is
// one. Heartbeats and reports of a stall go by the clock, so they do not count.
func allocatingStack(round func()) string {
	const rounds = 40
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // a sync.Pool keeps an item for each processor
	round()
	before := allocationsByStack()
	runtime.MemProfileRate = 1
	for range rounds {
		round()
	}
	runtime.MemProfileRate = 0
	for stack, count := range allocationsByStack() {
		timed := strings.Contains(stack, "(*stall).report")
		if strings.Contains(stack, "allocatingStack") && !timed && count-before[stack] >= rounds/2 {
			return stack
		}
	}
	return ""
}

func allocationsByStack() map[string]int64 {
	runtime.GC() // the profile is as of the latest one
	n, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, 2*n+64)
	n, _ = runtime.MemProfile(records, true)
	counts := map[string]int64{}
	for _, record := range records[:n] {
		var stack strings.Builder
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			fmt.Fprintf(&stack, "%s:%d\n", frame.Function, frame.Line)
		}
		counts[stack.String()] += record.AllocObjects
	}
	return counts
}

// waitingRankParks has rank 1 come only once rank 0's call is asleep in the poller.
func waitingRankParks(ctx context.Context, c *weft.Comm) error {
	if c.Rank() == 1 {
		return errors.Join(weft.Recv(ctx, c, []int{0}, 0), c.Barrier(ctx))
	}
	barrier := weft.StartBarrier(ctx, c)
	stacks := make([]byte, 1<<20)
	parked := wait.Until(ctx, func() (bool, error) {
		return bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("(*Parker).Sleep")), nil
	})
	return errors.Join(parked, weft.Send(ctx, c, []int{0}, 1), barrier.Wait())
}
