package control

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/testing/simnet"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// cluster is a job on an in-memory network with two rails, one rank a host.
type cluster struct {
	testing.TB
	net     *simnet.Net
	hosts   []*simnet.Host
	groups  []*Group
	engines []*fakeEngine
	log     testenv.Log
}

const (
	testPeerTimeout = 4 * time.Second
	hangTime        = 15 * time.Minute
)

func newCluster(tb testing.TB, size int) *cluster {
	c := &cluster{TB: tb, net: simnet.New(2), groups: make([]*Group, size)}
	for rank := range size {
		c.hosts = append(c.hosts, c.net.Host(rank))
		c.engines = append(c.engines, new(fakeEngine))
	}
	return c
}

// simulate runs f on a fake clock, so that times are exact on any machine, and
// checks that closing the groups leaves no socket or goroutine.
func simulate(t *testing.T, size int, f func(c *cluster)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t, size)
		// Heartbeats keep a fake clock running, so a wait that never ends would spin.
		defer time.AfterFunc(hangTime, func() {
			debug.SetTraceback("all")
			panic(t.Name() + " hangs")
		}).Stop()
		defer c.close()
		f(c)
	})
}

func (c *cluster) close() {
	closeAll(c.groups)
	if open := c.net.Open(); open != 0 {
		c.Errorf("%d sockets are left open", open)
	}
}

func closeAll(groups []*Group) {
	testrank.Each(len(groups), func(rank int) {
		if groups[rank] != nil {
			_ = groups[rank].Close()
		}
	})
}

// seeds returns how many of n seeds to run.
func seeds(n uint64) uint64 {
	if testing.Short() {
		return max(n/10, 1)
	}
	return n
}

func (c *cluster) config(rank int) Config {
	return Config{
		Rank: rank, Size: len(c.hosts), Addr: netip.AddrPortFrom(simnet.Addr(0, 0), 29500).String(),
		Host: fmt.Sprint("host", rank), Timeout: time.Minute, PeerTimeout: testPeerTimeout,
		Network: c.hosts[rank], Log: c.log.Logger().With("rank", rank),
	}
}

// tryJoin joins the ranks, but for those whose edit sets Size to 0.
func (c *cluster) tryJoin(edit func(*Config)) []error {
	errs := make([]error, len(c.hosts))
	testrank.Each(len(c.hosts), func(rank int) {
		cfg := c.config(rank)
		if edit != nil {
			edit(&cfg)
		}
		if cfg.Size > 0 {
			c.groups[rank], errs[rank] = Join(c.Context(), cfg)
		}
	})
	return errs
}

func (c *cluster) join(edit func(*Config)) {
	c.Helper()
	if err := errors.Join(c.tryJoin(edit)...); err != nil {
		c.Fatal(err)
	}
	for rank, g := range c.groups {
		g.Attach(c.engines[rank])
	}
	time.Sleep(250 * time.Millisecond) // Join waits only for the connections of its tree
}

// isolate cuts the listed hosts off from the others.
func (c *cluster) isolate(hosts ...int) {
	c.net.Cut(func(a, b netip.Addr) bool {
		hostA, _ := simnet.Place(a)
		hostB, _ := simnet.Place(b)
		return slices.Contains(hosts, hostA) && !slices.Contains(hosts, hostB)
	})
}

func (c *cluster) wantText(err error, parts ...string) {
	c.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			c.Errorf("got %v, want an error with %q", err, part)
		}
	}
}

// wantBlame checks that every group but the guilty rank's own names that rank.
func (c *cluster) wantBlame(groups []*Group, guilty int, parts ...string) {
	c.Helper()
	for _, g := range groups {
		if g == nil || g.Rank() == guilty {
			continue
		}
		if e, ok := errors.AsType[*errs.RankError](g.Fault()); !ok || e.Rank != guilty || e.Host != g.Host(guilty) {
			c.Errorf("rank %d: got %v, want a RankError for rank %d", g.Rank(), g.Fault(), guilty)
		}
		c.wantText(g.Fault(), parts...)
	}
}

func (c *cluster) wantHealthy(groups ...*Group) {
	c.Helper()
	for _, g := range groups {
		if err := g.Fault(); err != nil {
			c.Errorf("rank %d: %v", g.Rank(), err)
		}
	}
}

// wantWorking runs an exchange on the groups, which must be all of one's members.
func (c *cluster) wantWorking(groups []*Group) {
	c.Helper()
	groups = slices.DeleteFunc(slices.Clone(groups), func(g *Group) bool { return g == nil })
	testrank.Each(len(groups), func(i int) {
		g := groups[i]
		payloads, err := g.Exchange(c.Context(), []byte(g.Host(g.Rank())))
		if err != nil || len(payloads) != len(groups) {
			c.Errorf("rank %d: exchange gave %d payloads of %d: %v", g.Rank(), len(payloads), len(groups), err)
		}
		for rank, payload := range payloads {
			if string(payload) != g.Host(rank) {
				c.Errorf("rank %d: the payload of rank %d is %q", g.Rank(), rank, payload)
			}
		}
	})
}

// stall has a rank wait on peers, as an engine would, until its group fails or ctx ends.
func (c *cluster) stall(ctx context.Context, rank int, seq uint64, peers ...int) {
	e, g := c.engines[rank], c.groups[rank]
	call, ok := e.Call(seq)
	if ok {
		e.set(func() { e.waitingOn = peers })
	} else {
		call = "Recv"
	}
	for began := time.Now(); ; {
		select {
		case <-time.After(stallPeriod):
			g.Stalled(Stall{Seq: seq, Call: call, Peers: peers, Waited: time.Since(began)})
		case <-g.Done():
			return
		case <-ctx.Done():
			return
		}
	}
}

type fakeEngine struct {
	mu        sync.Mutex
	calls     []string
	waitingOn []int
	incoming  []streamKey
}

func (e *fakeEngine) set(f func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	f()
}

func (e *fakeEngine) start(calls ...string) { e.set(func() { e.calls = append(e.calls, calls...) }) }

func (e *fakeEngine) Call(seq uint64) (text string, ok bool) {
	e.set(func() {
		ok = seq >= 1 && seq <= uint64(len(e.calls))
		if ok {
			text = e.calls[seq-1]
		}
	})
	return text, ok
}

func (e *fakeEngine) Progress() (started uint64, waitingOn []int) {
	e.set(func() { started, waitingOn = uint64(len(e.calls)), e.waitingOn })
	return started, waitingOn
}

func (e *fakeEngine) Incoming(peer, id int) {
	e.set(func() { e.incoming = append(e.incoming, streamKey{peer, id}) })
}
