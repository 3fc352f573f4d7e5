package bench_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/memconn"
	"github.com/weftccl/weft/internal/memnet"
	"github.com/weftccl/weft/transport"
)

// BenchmarkScale runs the real rendezvous and schedules for thousands of ranks,
// each a goroutine that stands for a host, over networks in memory. It reports
// the traffic of the busiest ranks; its times mean nothing.
//
//	go test ./bench -run - -bench Scale -benchtime 1x
func BenchmarkScale(b *testing.B) {
	for _, ranks := range []int{256, 1024, 4096} {
		// The algorithms are those that the planner gives a cluster of this size. Left
		// to itself, it would plan for thousands of ranks on this machine's cores.
		for _, call := range []struct {
			algo  string
			bytes int
		}{{"doubling", 8}, {"halving", 256 << 10}} {
			b.Run(fmt.Sprintf("ranks=%d/%s", ranks, call.algo), func(b *testing.B) {
				for b.Loop() {
					countTraffic(b, ranks, call.algo, call.bytes)
				}
			})
		}
	}
}

// simulatedRank is one rank, and the meters on its two networks.
type simulatedRank struct {
	host *memnet.Host
	comm *weft.Comm

	mu    sync.Mutex
	conns []*memconn.Conn
}

func countTraffic(b *testing.B, n int, algo string, bytes int) {
	ctx, network, ranks := b.Context(), memnet.New(1), make([]simulatedRank, n)
	all := func(step func(rank int, r *simulatedRank) error) {
		errs := make([]error, n)
		var wg sync.WaitGroup
		for rank := range ranks {
			wg.Go(func() { errs[rank] = step(rank, &ranks[rank]) })
		}
		wg.Wait()
		if err := errors.Join(slices.Compact(errs)...); err != nil {
			b.Fatalf("%.500s", err)
		}
	}
	busiest := func(among []simulatedRank, unit string, count func(*simulatedRank) int) {
		most := 0
		for i := range among {
			most = max(most, count(&among[i]))
		}
		b.ReportMetric(float64(most), unit)
	}

	mem := memconn.New(memconn.Options{})
	all(func(rank int, r *simulatedRank) (err error) {
		r.host = network.Host(rank)
		r.comm, err = weft.Join(control.WithNetwork(ctx, r.host), weft.Config{
			Rank: rank, Size: n, Addr: netip.AddrPortFrom(memnet.Addr(0, 0), 29500).String(),
			HostID: fmt.Sprint(rank), Algo: algo, PeerTimeout: time.Hour, Log: slog.New(slog.DiscardHandler),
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

	all(func(rank int, r *simulatedRank) error {
		buf := slices.Repeat([]int32{int32(rank)}, bytes/4)
		err := weft.AllReduce(ctx, r.comm, buf, buf, weft.Sum)
		if want := int32(n * (n - 1) / 2); err == nil && (slices.Min(buf) != want || slices.Max(buf) != want) {
			err = fmt.Errorf("rank %d has a wrong sum", rank)
		}
		return err
	})
	sent := func(of func(memconn.Counts) uint64) func(*simulatedRank) int {
		return func(r *simulatedRank) (sum int) {
			for _, c := range r.conns {
				sum += int(of(c.Counts()))
			}
			return sum
		}
	}
	busiest(ranks, "allreduce-conns", func(r *simulatedRank) int { return len(r.conns) })
	busiest(ranks, "allreduce-msgs-sent", sent(func(c memconn.Counts) uint64 { return c.MessagesSent }))
	busiest(ranks, "allreduce-B-sent", sent(func(c memconn.Counts) uint64 { return c.BytesSent }))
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
	if c, ok := conn.(*memconn.Conn); ok {
		e.rank.mu.Lock()
		defer e.rank.mu.Unlock()
		e.rank.conns = append(e.rank.conns, c)
	}
	return conn, err
}
