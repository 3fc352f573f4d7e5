package faulttest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/simnet"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
)

var (
	firstSeed = flag.Int("seed", 1, "the first seed of TestSeededFaults")
	seedCount = flag.Int("seeds", 100, "how many seeds it runs")
)

// TestSeededFaults runs the real engine and control plane over fakes. Data
// connections delay and refuse, control connections are reset again and again, and
// one rank meets a fault. A seed fixes the job, its calls, the fault, and the
// fakes' choices; goroutines still run in any order.
func TestSeededFaults(t *testing.T) {
	t.Parallel()
	count := *seedCount
	if testing.Short() {
		count = min(count, 12)
	}
	several(count, func(i int) {
		seed := *firstSeed + i
		if err := newScenario(uint64(seed)).run(t.Context()); err != nil {
			t.Errorf("replay with -run SeededFaults -seeds 1 -seed %d:\n%v", seed, err)
		}
	})
}

var faults = []string{"none", "kill", "break", "abort", "cancel", "close"}

const scenarioSteps = 12

type scenario struct {
	seed         uint64
	size, victim int
	algo, fault  string
	step         int64         // at whose start the fault's delay begins
	delay        time.Duration // zero puts it between calls

	net   *simnet.Net
	hosts []*simnet.Host

	mu    sync.Mutex
	conns []*faultconn.Conn // the victim's
	dead  bool
}

var errInjected = errors.New("an injected fault")

func newScenario(seed uint64) *scenario {
	rng := rand.New(rand.NewPCG(seed, 2))
	s := &scenario{seed: seed, size: 2 + rng.IntN(6), fault: faults[seed%uint64(len(faults))], net: simnet.New(2)}
	s.victim = rng.IntN(s.size)
	s.step = 1 + rng.Int64N(scenarioSteps-1)
	s.delay = time.Duration(rng.IntN(3)*rng.IntN(2000)) * time.Microsecond
	s.algo = []string{"", "", "ring", "tree"}[rng.IntN(4)]
	for rank := range s.size {
		s.hosts = append(s.hosts, s.net.Host(rank))
	}
	return s
}

func (s *scenario) run(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	var resets sync.WaitGroup
	defer resets.Wait()
	defer cancel()
	resets.Go(func() {
		rng := rand.New(rand.NewPCG(s.seed, 3))
		// The pauses grow, so that a loaded machine has time for more than handshakes.
		for began := time.Now(); secure.Sleep(ctx, time.Duration(rng.Int64N(int64(30*time.Millisecond+time.Since(began)/2)))); {
			// A kill just after a reset leaves no evidence, and is found only at the peer timeout.
			s.net.Reset(func(a, b int) bool { return rng.IntN(8) == 0 && (s.fault != "kill" || a != s.victim && b != s.victim) })
		}
	})
	errs := make([]error, s.size)
	testrank.Each(s.size, func(rank int) {
		if err := s.runRank(ctx, rank); err != nil {
			errs[rank] = fmt.Errorf("rank %d of %d, with %s on rank %d: %w", rank, s.size, s.fault, s.victim, err)
		}
	})
	err := errors.Join(errs...)
	if open := s.net.Open(); err == nil && open > 0 {
		err = fmt.Errorf("%d sockets are left open", open)
	}
	return err
}

func (s *scenario) join(ctx context.Context, rank int) (*weft.Comm, error) {
	opts := faultconn.Options{Name: "flaky", Seed: s.seed, Refuse: 0.3}
	if rank == s.victim {
		opts.OnConnect = func(_ string, c *faultconn.Conn) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.conns = append(s.conns, c)
			if s.dead {
				c.Break(errInjected)
			}
		}
	}
	flaky := faultconn.New(opts)
	opts.Name, opts.Refuse = "slow", 0
	return weft.Join(control.WithNetwork(ctx, s.hosts[rank]), weft.Config{
		Rank: rank, Size: s.size, Addr: netip.AddrPortFrom(simnet.Addr(0, 0), 1).String(), Algo: s.algo,
		Transports: []string{"flaky", "slow"}, Plugins: []transport.Transport{flaky, faultconn.New(opts)},
		HostID: fmt.Sprint("host", rank), Log: slog.New(slog.DiscardHandler),
	})
}

func (s *scenario) inject(c *weft.Comm, cancel context.CancelCauseFunc) {
	switch s.fault {
	case "kill":
		s.hosts[s.victim].Kill()
		defer cancel(errInjected) // or its goroutines would wait out the peer timeout
		fallthrough
	case "break":
		s.mu.Lock()
		defer s.mu.Unlock()
		s.dead = s.fault == "kill"
		for _, conn := range s.conns {
			conn.Break(errInjected)
		}
	case "abort":
		c.Abort(errInjected)
	case "cancel":
		cancel(errInjected)
	case "close":
		_ = c.Close()
	}
}

// runRank checks that every result is right, that the fault is put down to the
// victim, and that the survivors then finish the work.
func (s *scenario) runRank(ctx context.Context, rank int) error {
	c, err := s.join(ctx, rank)
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	work := Workload{Seed: s.seed, MaxBytes: 64 << 10}
	calls, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	var injecting sync.WaitGroup
	var step int64
	// With a fault to come, the work has no end.
	for ; err == nil && (step < scenarioSteps || s.fault != "none"); step++ {
		if rank == s.victim && step == s.step {
			injecting.Go(func() { time.Sleep(s.delay); s.inject(c, cancel) })
			if s.delay == 0 {
				injecting.Wait()
			}
		}
		if err = work.Step(calls, c, step); err == nil && step == 0 {
			err = c.Barrier(calls) // so that there is a connection to break
		}
	}
	injecting.Wait()
	leaves := s.fault == "kill" || s.fault == "close"
	if s.fault == "none" || errors.Is(err, errWrong) || ctx.Err() != nil {
		return err
	}
	if rank == s.victim && leaves {
		return nil
	}
	if err := s.checkBlame(rank, err); err != nil {
		return err
	}

	size := s.size
	if leaves {
		size--
	}
	if c, step, err = shrinkAndResume(ctx, c, step-1); err == nil && c.Size() != size {
		err = fmt.Errorf("it has %d ranks, not %d", c.Size(), size)
	}
	for end := step + 4; err == nil && step < end; step++ {
		err = work.Step(ctx, c, step)
	}
	if err != nil {
		return fmt.Errorf("after Shrink: %w", err)
	}
	return nil
}

func (s *scenario) checkBlame(rank int, err error) error {
	e, ok := errors.AsType[*weft.RankError](err)
	switch injected := strings.Contains(err.Error(), errInjected.Error()); {
	case s.fault == "break": // either end of a connection may blame the other
		ok = ok && injected
	case s.fault == "cancel" && rank == s.victim:
		ok = injected
	default:
		ok = ok && e.Rank == s.victim && (injected || s.fault == "kill" || s.fault == "close")
	}
	if !ok {
		return fmt.Errorf("the wrong error: %w", err)
	}
	return nil
}
