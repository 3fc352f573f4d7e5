// Package transporttest checks a back end against the contract in package
// transport. One call runs the whole suite:
//
//	func TestConformance(t *testing.T) {
//		transporttest.Run(t, mine.New(), transporttest.Options{})
//	}
//
// Both ends run in the test's process. The suite drives them as strictly as the
// contract allows: an end is polled only while it has a request open.
package transporttest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft/transport"
)

// Options fit the suite to a back end and a machine. The zero value suits most.
type Options struct {
	// Peer is the transport of the second end, if it is set up differently.
	Peer transport.Transport

	// Large is the length of the longest message: 8 MiB if 0.
	Large int

	// Messages is how many messages the longer checks send: 1000 if 0.
	Messages int

	// Timeout is how long anything may take before it counts as hung: 30 s if 0.
	Timeout time.Duration

	// Settle is how long the suite watches for something that must not happen,
	// and how long it lets data in flight arrive: 30 ms if 0.
	Settle time.Duration

	// Env is given to both ends. If it is nil, they keep to loopback.
	Env *transport.Env

	// GPU turns on the checks of GPU memory.
	GPU GPUAllocator
}

// GPUAllocator gives the checks their GPU memory.
type GPUAllocator interface {
	// AllocGPU returns some that lasts until the test ends, and a view of the same bytes that the CPU may use.
	AllocGPU(tb testing.TB, size int) (m transport.GPUMemory, view []byte)
}

func (o Options) withDefaults(tr transport.Transport) Options {
	if o.Peer == nil {
		o.Peer = tr
	}
	o.Large = max(cmp.Or(o.Large, 8<<20), 4*transport.EagerLimit)
	o.Messages = cmp.Or(o.Messages, 1000)
	o.Timeout = cmp.Or(o.Timeout, 30*time.Second)
	o.Settle = cmp.Or(o.Settle, 30*time.Millisecond)
	env := transport.Env{Loopback: true}
	if o.Env != nil {
		env = *o.Env
	}
	env.Log = cmp.Or(env.Log, slog.New(slog.DiscardHandler))
	o.Env = &env
	return o
}

type check struct {
	name string
	run  func(*fixture)
}

var gpuChecks = []check{
	{"MovesGPUMemory", checkGPU},
	{"DropsWhatDoesNotFitAGPU", checkGPUTruncation},
	{"DeliversToAGPUAfterThePeerClosed", checkGPUAfterPeerClosed},
	{"FailsWithoutAGPURegistration", checkGPUDeregistered},
	{"AllocatesNothingForAGPU", checkGPUAllocations},
}

var checks = []check{
	{"DescribesItself", checkDescription},
	{"CarriesEveryLength", checkLengths},
	{"MatchesInPostingOrder", checkOrder},
	{"DropsWhatDoesNotFit", checkTruncation},
	{"BuffersShortSends", checkEager},
	{"NeedsNoCallAfterDone", checkNoCallAfterDone},
	{"SetsDoneOnlyInCalls", checkDoneOnlyInCalls},
	{"DirectionsAreIndependent", checkDuplex},
	{"ReportsMovement", checkMoved},
	{"WakesASleepingDriver", checkWaking},
	{"LetsAnIdleDriverSleep", checkSleeping},
	{"AllocatesNothing", checkAllocations},
	{"DeliversBeforeClosing", checkCloseDelivers},
	{"ReportsAClosedPeer", checkPeerClosed},
	{"LeavesBuffersAloneAfterClose", checkCloseAbandons},
	{"KeepsConnectionsApart", checkManyConnections},
	{"ConnectHonoursItsContext", checkConnectCancelled},
	{"ProvesTheKey", checkKey},
	{"MovesRegisteredMemory", checkRegistrar},
	{"CountsTraffic", checkMeter},
	{"LeavesNothingBehind", checkLeaks},
}

// Run checks tr, with a subtest for each behaviour. It counts the process's
// allocations, goroutines and descriptors, so no other test may run beside it.
func Run(t *testing.T, tr transport.Transport, opts Options) {
	t.Helper()
	run(t, tr, opts, checks)
	if opts.GPU != nil {
		RunGPU(t, tr, opts)
	}
}

// RunGPU is the part of Run that needs [Options.GPU].
func RunGPU(t *testing.T, tr transport.Transport, opts Options) {
	t.Helper()
	run(t, tr, opts, gpuChecks)
}

func run(t *testing.T, tr transport.Transport, opts Options, checks []check) {
	t.Helper()
	for _, check := range checks {
		t.Run(check.name, func(t *testing.T) { check.run(newFixture(t, tr, opts)) })
	}
}

// Pair opens tr twice and connects the two ends, for a back end's own tests and
// benchmarks. It closes them when the test ends.
func Pair(tb testing.TB, tr transport.Transport, opts Options) (a, b transport.Conn) {
	tb.Helper()
	x, y := newFixture(tb, tr, opts).pair()
	return x.Conn, y.Conn
}

// fixture is two ranks with one transport open at each.
type fixture struct {
	testing.TB
	Options
	transport  transport.Transport
	registries [2]*transport.Registry
	ends       []*end
	sides      []net.Conn
}

func newFixture(tb testing.TB, tr transport.Transport, opts Options) *fixture {
	tb.Helper()
	f := &fixture{TB: tb, Options: opts.withDefaults(tr), transport: tr}
	tb.Cleanup(f.close)
	f.open()
	return f
}

func (f *fixture) open() {
	f.Helper()
	ctx, cancel := f.deadline()
	defer cancel()
	for i, tr := range []transport.Transport{f.transport, f.Peer} {
		var err error
		if f.registries[i], err = transport.Open(ctx, *f.Env, []transport.Transport{tr}, nil); err != nil {
			f.Fatalf("Open: %v", err)
		}
	}
}

func (f *fixture) deadline() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), f.Timeout)
}

func (f *fixture) endpoint(i int) transport.Endpoint {
	return f.registries[i].Endpoint(f.transport.Name())
}

// links returns the two views of a fresh link.
func (f *fixture) links() [2]transport.Link {
	var key [32]byte
	_, _ = rand.Read(key[:]) // It never fails.
	x, y := net.Pipe()
	f.sides = append(f.sides, x, y)
	return [2]transport.Link{
		{Side: x, First: true, Key: key, Peer: "the second end", SameHost: true},
		{Side: y, Key: key, Peer: "the first end", SameHost: true},
	}
}

// connect makes both ends of each link at once. The context ends on return, as
// it may in a job.
func (f *fixture) connect(timeout time.Duration, links ...[2]transport.Link) ([][2]*end, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	conns := make([]transport.Conn, 2*len(links))
	errs := make([]error, len(conns))
	var wg sync.WaitGroup
	for i := range conns {
		wg.Go(func() { conns[i], _, errs[i] = f.registries[i%2].Connect(ctx, links[i/2][i%2]) })
	}
	f.within(timeout+f.Timeout, "Connect", wg.Wait)
	pairs := make([][2]*end, len(links))
	for i, conn := range conns {
		if errs[i] == nil {
			pairs[i/2][i%2] = &end{Conn: conn, f: f}
			f.ends = append(f.ends, pairs[i/2][i%2])
		}
	}
	return pairs, errors.Join(errs...)
}

func (f *fixture) pair() (a, b *end) {
	f.Helper()
	pairs, err := f.connect(f.Timeout, f.links())
	if err != nil {
		f.Fatalf("Connect: %v", err)
	}
	return pairs[0][0], pairs[0][1]
}

// within fails the test if call is still running after the limit.
func (f *fixture) within(limit time.Duration, what string, call func()) {
	f.Helper()
	done := make(chan struct{})
	go func() {
		defer close(done)
		call()
	}()
	select {
	case <-done:
	case <-time.After(limit):
		f.Fatalf("%s has not returned after %v", what, limit)
	}
}

func (f *fixture) close() {
	// Messages that nobody will receive must not hold up the clean-up.
	ctx, cancel := context.WithTimeout(context.Background(), f.Settle)
	defer cancel()
	var wg sync.WaitGroup
	for _, e := range f.ends {
		wg.Go(func() { _ = e.Close(ctx) }) // Its peer may be gone.
	}
	f.within(f.Timeout, "Conn.Close, whose context has ended,", wg.Wait)
	for _, side := range f.sides {
		_ = side.Close()
	}
	for _, r := range f.registries {
		if r == nil {
			continue
		}
		var err error
		f.within(f.Timeout, "Endpoint.Close", func() { err = r.Close() })
		if err != nil {
			f.Error(err)
		}
	}
	f.ends, f.sides = nil, nil
	clear(f.registries[:])
}
