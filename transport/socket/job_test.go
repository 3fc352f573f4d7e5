package socket_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
)

// marker fills every broadcast, for a tap to look for.
const marker = "weights in the clear"

// checkedCalls runs seeded collectives and checks each result, until the standard
// input of some rank ends. It then prints how many damaged records this rank found.
func checkedCalls() error {
	var stop atomic.Int32
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop.Store(1)
	}()
	ctx := context.Background()
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	c, err := weft.Join(ctx, cfg)
	if err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(1, 1))
	for step, stopping := 0, []int32{0}; stopping[0] == 0; step++ {
		count := 1 + random.IntN([]int{4, 300, 5000, 100_000}[random.IntN(4)])
		if err := checkedStep(ctx, c, step, count); err != nil {
			return fmt.Errorf("step %d, of %d elements: %w", step, count, err)
		}
		if err := weft.AllReduce(ctx, c, stopping, []int32{stop.Load()}, weft.Max); err != nil {
			return err
		}
		fmt.Print(stepMark)
	}
	var damaged uint64
	for _, peer := range c.Stats().Peers {
		for _, d := range peer.Devices {
			damaged += d.Damaged
		}
	}
	fmt.Println(resultMark, damaged)
	return c.Close()
}

func checkedStep(ctx context.Context, c *weft.Comm, step, count int) error {
	n := c.Size()
	value := func(rank, i int) int32 { return int32((rank + 1) * (step + i)) }
	mine := make([]int32, count)
	for i := range mine {
		mine[i] = value(c.Rank(), i)
	}
	check := func(got []int32, want func(i int) int32, err error) error {
		for i := 0; i < len(got) && err == nil; i++ {
			if got[i] != want(i) {
				err = fmt.Errorf("element %d is %d, not %d", i, got[i], want(i))
			}
		}
		return err
	}
	switch step % 4 {
	case 0:
		want := bytes.Repeat([]byte(marker), 1+count/8)
		buf := make([]byte, len(want))
		root := step / 4 % n
		if c.Rank() == root {
			copy(buf, want)
		}
		err := weft.Broadcast(ctx, c, buf, root)
		if err == nil && !bytes.Equal(buf, want) {
			err = fmt.Errorf("wrong bytes from rank %d", root)
		}
		return err
	case 1:
		all := make([]int32, n*count)
		return check(all, func(i int) int32 { return value(i/count, i%count) }, weft.AllGather(ctx, c, all, mine))
	default:
		return check(mine, func(i int) int32 { return value(n*(n+1)/2-1, i) }, weft.AllReduce(ctx, c, mine, mine, weft.Sum))
	}
}

const (
	stepMark   = "\x01"
	resultMark = "result:"
)

// job is one rank on each host.
type job struct {
	tb    testing.TB
	ranks []*rank
}

type rank struct {
	stdin io.Closer
	out   testenv.Log
	steps atomic.Int64
	ended chan struct{}
	err   error
}

func (r *rank) Write(p []byte) (int, error) {
	r.steps.Add(int64(bytes.Count(p, []byte(stepMark))))
	_, err := r.out.Write(bytes.ReplaceAll(p, []byte(stepMark), nil))
	return len(p), err
}

func newHosts(tb testing.TB, hosts int) *netns.Net {
	tb.Helper()
	if t, ok := tb.(*testing.T); ok {
		if testing.Short() {
			t.Skip("starts processes in network namespaces")
		}
		t.Parallel()
	}
	return netns.New(tb, hosts)
}

func startJob(tb testing.TB, n *netns.Net, role string, env ...string) *job {
	tb.Helper()
	j := &job{tb: tb}
	var running sync.WaitGroup
	for i, h := range n.Hosts {
		r := &rank{ended: make(chan struct{})}
		cmd := h.Exec(testrank.Argv(tb, role, env...)...)
		cmd.Env = append(cmd.Environ(), "WEFT_TOKEN=the token of this test")
		cmd.Env = append(cmd.Env, testrank.Env(i, len(n.Hosts), n.Hosts[0].Addr("eth0"), 29500)...)
		cmd.Stdout, cmd.Stderr = r, r
		var err error
		if r.stdin, err = cmd.StdinPipe(); err == nil {
			err = cmd.Start()
		}
		if err != nil {
			tb.Fatal(err)
		}
		running.Go(func() {
			defer close(r.ended)
			r.err = cmd.Wait()
		})
		j.ranks = append(j.ranks, r)
	}
	tb.Cleanup(func() {
		running.Wait()
		if tb.Failed() {
			tb.Log(j)
		}
	})
	return j
}

func (j *job) String() string {
	var text strings.Builder
	for i, r := range j.ranks {
		fmt.Fprintf(&text, "rank %d, after %d steps:\n%s", i, r.steps.Load(), &r.out)
	}
	return text.String()
}

const stalled = time.Minute

// await fails if a rank ends first, or the job stalls.
func (j *job) await(what string, done func() bool) {
	j.tb.Helper()
	var steps int64
	for moved := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		if now := j.ranks[0].steps.Load(); now != steps {
			steps = now
			moved = time.Now()
		}
		for i, r := range j.ranks {
			select {
			case <-r.ended:
				j.tb.Fatalf("waiting for %s, rank %d ended: %v", what, i, r.err)
			default:
			}
		}
		if time.Since(moved) > stalled {
			j.tb.Fatalf("waiting for %s, the job stalled", what)
		}
	}
}

func (j *job) advance(steps int64) {
	j.tb.Helper()
	goal := j.ranks[0].steps.Load() + steps
	j.await("more steps", func() bool { return j.ranks[0].steps.Load() >= goal })
}

// finish stops the job, and returns the sum of the ranks' results.
func (j *job) finish() (sum float64) {
	j.tb.Helper()
	_ = j.ranks[0].stdin.Close()
	for i, r := range j.ranks {
		select {
		case <-r.ended:
		case <-time.After(stalled):
			j.tb.Fatalf("rank %d does not end", i)
		}
		var result float64
		_, text, _ := strings.Cut(r.out.String(), resultMark)
		if _, err := fmt.Sscan(text, &result); err != nil || r.err != nil {
			j.tb.Fatalf("rank %d failed: %v", i, r.err)
		}
		sum += result
	}
	return sum
}

func TestRanksThatDifferInEncryptionDoNotJoin(t *testing.T) {
	_, errs := testjob.Join(t.Context(), 2, func(cfg *weft.Config) {
		cfg.Encrypt = []transport.Encryption{transport.EncryptAuto, transport.EncryptOff}[cfg.Rank]
	})
	for rank, err := range errs {
		if err == nil || !strings.Contains(err.Error(), "WEFT_ENCRYPT") {
			t.Errorf("rank %d: got %v, want an error that names the setting", rank, err)
		}
	}
}
