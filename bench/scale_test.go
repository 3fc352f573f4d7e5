package bench_test

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"math/bits"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/simnet"
	"github.com/weftccl/weft/transport"
)

var scaleRanks = flag.Int("ranks", 64, "the ranks in TestScale, a power of two")

// TestScale runs the real rendezvous and schedules for many ranks, each a goroutine
// that stands for a host, over networks in memory. The clock is fake, so that one
// machine can do the work of all within their timeouts. With -v it prints the
// traffic of the busiest ranks.
func TestScale(t *testing.T) {
	// These are what the planner gives a large cluster. Left to itself, it would plan
	// for all those ranks on this machine's cores.
	hops := bits.Len(uint(*scaleRanks)) - 1
	for _, call := range []struct {
		algo            string
		bytes, messages int
	}{{"doubling", 8, hops}, {"halving", 256 << 10, 2 * hops}} {
		t.Run(call.algo, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				counts := countTraffic(t, *scaleRanks, call.algo, call.bytes)
				t.Log(counts)
				if counts["allreduce-conns"] != hops || counts["allreduce-msgs-sent"] != call.messages {
					t.Errorf("want %d connections and %d messages", hops, call.messages)
				}
			})
		})
	}
}

// simulatedRank is one rank, and the meters on its two networks.
type simulatedRank struct {
	host *simnet.Host
	comm *weft.Comm

	mu    sync.Mutex
	conns []*faultconn.Conn

	connected func() // called before the rank's first send
}

func countTraffic(t *testing.T, n int, algo string, bytes int) map[string]int {
	counts := map[string]int{}
	ctx := t.Context()
	network := simnet.New(1)
	ranks := make([]simulatedRank, n)
	all := func(step func(rank int, r *simulatedRank) error) {
		onEach(t, n, func(rank int) error { return step(rank, &ranks[rank]) })
	}
	busiest := func(among []simulatedRank, unit string, count func(*simulatedRank) int) {
		most := 0
		for i := range among {
			most = max(most, count(&among[i]))
		}
		counts[unit] = most
	}

	mem := faultconn.New(faultconn.Options{})
	all(func(rank int, r *simulatedRank) (err error) {
		r.host = network.Host(rank)
		r.comm, err = weft.Join(control.WithNetwork(ctx, r.host), weft.Config{
			Rank: rank, Size: n, Addr: netip.AddrPortFrom(simnet.Addr(0, 0), 29500).String(),
			HostID: fmt.Sprint(rank), Algo: algo, NoMeasure: true, Log: slog.New(slog.DiscardHandler),
			Transports: []string{mem.Name()}, Plugins: []transport.Transport{metered{mem, r}},
		})
		return err
	})
	defer all(func(_ int, r *simulatedRank) error { return r.comm.Close() })
	for name, among := range map[string][]simulatedRank{"root": ranks[:1], "other": ranks[1:]} {
		busiest(among, "join-"+name+"-conns", func(r *simulatedRank) int { return r.host.Counts().Conns })
		busiest(among, "join-"+name+"-msgs", func(r *simulatedRank) int { return r.host.Counts().Writes })
		busiest(among, "join-"+name+"-B", func(r *simulatedRank) int { return r.host.Counts().Bytes })
	}

	// A rank that spins stops the fake clock, which connecting needs. So none
	// starts until all have connected.
	var everyone sync.WaitGroup
	everyone.Add(n)
	all(func(rank int, r *simulatedRank) error {
		r.connected = sync.OnceFunc(func() {
			everyone.Done()
			everyone.Wait()
		})
		defer r.connected()
		buf := slices.Repeat([]int32{int32(rank)}, bytes/4)
		err := weft.AllReduce(ctx, r.comm, buf, buf, weft.Sum)
		if want := int32(n * (n - 1) / 2); err == nil && (slices.Min(buf) != want || slices.Max(buf) != want) {
			err = fmt.Errorf("rank %d has a wrong sum", rank)
		}
		return err
	})
	sent := func(of func(faultconn.Counts) uint64) func(*simulatedRank) int {
		return func(r *simulatedRank) (sum int) {
			for _, c := range r.conns {
				sum += int(of(c.Counts()))
			}
			return sum
		}
	}
	busiest(ranks, "allreduce-conns", func(r *simulatedRank) int { return len(r.conns) })
	busiest(ranks, "allreduce-msgs-sent", sent(func(c faultconn.Counts) uint64 { return c.MessagesSent }))
	busiest(ranks, "allreduce-B-sent", sent(func(c faultconn.Counts) uint64 { return c.BytesSent }))
	return counts
}

// metered hands each of one rank's connections to that rank.
type metered struct {
	transport.Transport
	rank *simulatedRank
}

type meteredEndpoint struct {
	transport.Endpoint
	rank *simulatedRank
}

func (m metered) Open(ctx context.Context, env transport.Env) (transport.Endpoint, error) {
	e, err := m.Transport.Open(ctx, env)
	return meteredEndpoint{e, m.rank}, err
}

func (e meteredEndpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	conn, err := e.Endpoint.Connect(ctx, link)
	if c, ok := conn.(*faultconn.Conn); ok {
		e.rank.mu.Lock()
		defer e.rank.mu.Unlock()
		e.rank.conns = append(e.rank.conns, c)
		return meteredConn{c, e.rank}, nil
	}
	return conn, err
}

type meteredConn struct {
	transport.Conn
	rank *simulatedRank
}

func (c meteredConn) Send(r *transport.Request) {
	c.rank.connected()
	c.Conn.Send(r)
}
