// Package measure finds the sites, racks and slow hosts of a job that has no labels.
//
// One rank of each host probes others, in rounds whose number grows with log n
// (rounds.go, probe.go). Every rank gets all the results, and so draws the same
// conclusions (search.go, groups.go, network.go).
package measure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// MinHosts is the fewest among which one pair can be compared with another.
const MinHosts = 4

const (
	maxScore   = 1<<31 - 1
	maxFailure = 300 // bytes

	// The ids of the control streams, past those of any link.
	pingStream, sideStream = 1 << 20, 1<<20 + 1
)

// ErrGaveUp is the error, on every rank, of a measurement that failed and left the group sound.
var ErrGaveUp = errors.New("a probe failed")

// Group is the part of a control.Group that a measurement needs.
type Group interface {
	Rank() int
	Host(rank int) string
	Exchange(ctx context.Context, payload []byte) (map[int][]byte, error)
	Stream(peer, id int) io.ReadWriteCloser
	Withdraw(rank int)
	Abort(cause error)
	Done() <-chan struct{}
}

// Job is what is measured.
type Job struct {
	Group Group
	Ranks []int // the one that probes, by host

	// Limit bounds each wait for a partner.
	Limit time.Duration

	// Connect makes a data connection to a rank, which calls it too.
	Connect func(ctx context.Context, peer int, side io.ReadWriter) (transport.Conn, error)
}

// Run measures the network. All the group's members call it, and get the same result.
func Run(ctx context.Context, job Job) (Network, error) {
	m := &measurement{Job: job, ctx: ctx, host: slices.Index(job.Ranks, job.Group.Rank()), peers: map[int]*peer{}}
	n, err := infer(len(job.Ranks), m)
	m.close(err == nil)
	return n, err
}

// measurement is the prober of a real job.
type measurement struct {
	Job
	ctx   context.Context
	host  int           // this rank's, or -1 if another probes for it
	peers map[int]*peer // by host
	pump  *pump
}

// peer is a host that this one has been paired with.
type peer struct {
	rank        int
	pings, side io.ReadWriteCloser
	conn        transport.Conn // made for the first rate
}

// turn is this host's part in a round.
type turn struct {
	*peer  // nil if it sits the round out
	leads  bool
	result int64
}

func (m *measurement) turns(rounds []round) []turn {
	turns := make([]turn, len(rounds))
	for i, r := range rounds {
		at := slices.IndexFunc(r, func(p sample) bool { return p.a == m.host || p.b == m.host })
		if at < 0 {
			continue
		}
		other := r[at].a + r[at].b - m.host
		if m.peers[other] == nil {
			rank := m.Ranks[other]
			m.peers[other] = &peer{rank: rank, pings: m.Group.Stream(rank, pingStream), side: m.Group.Stream(rank, sideStream)}
		}
		turns[i] = turn{peer: m.peers[other], leads: r[at].a == m.host}
	}
	return turns
}

func (m *measurement) roundTrips(rounds []round) error {
	turns := m.turns(rounds)
	return m.share(rounds, turns, m.withEachPeer(turns, func(_ context.Context, p *peer) (err error) {
		for i := 0; i < len(turns) && err == nil; i++ {
			if t := &turns[i]; t.peer == p && t.leads {
				t.result, err = ping(p.pings)
			} else if t.peer == p {
				err = echo(p.pings)
			}
		}
		return err
	}))
}

func (m *measurement) rates(rounds []round, inStep bool) error {
	turns := m.turns(rounds)
	failure := m.withEachPeer(turns, func(ctx context.Context, p *peer) (err error) {
		if p.conn == nil {
			p.conn, err = m.Connect(ctx, p.rank, p.side)
		}
		return err
	})
	if failure == nil && m.host >= 0 && m.pump == nil {
		m.pump, failure = newPump()
	}
	for i := range turns {
		if i == 0 || inStep {
			if err := m.share(nil, nil, failure); err != nil {
				return err
			}
		}
		t := &turns[i]
		if t.peer == nil || failure != nil {
			continue
		}
		failure = m.step(t.peer, func(ctx context.Context, p *peer) (err error) {
			if t.leads {
				t.result, err = m.pump.lead(ctx, p.conn)
			} else {
				err = m.pump.follow(ctx, p.conn)
			}
			return err
		})
		if failure != nil {
			m.close(false) // so that later partners do not wait
		}
	}
	return m.share(rounds, turns, failure)
}

// withEachPeer runs a step with all the partners of some turns at once, and returns a failure.
func (m *measurement) withEachPeer(turns []turn, f func(context.Context, *peer) error) error {
	var peers []*peer
	for _, t := range turns {
		if t.peer != nil && !slices.Contains(peers, t.peer) {
			peers = append(peers, t.peer)
		}
	}
	failures := make([]error, len(peers))
	var all sync.WaitGroup
	for i, p := range peers {
		all.Go(func() { failures[i] = m.step(p, f) })
	}
	all.Wait()
	return cmp.Or(failures...)
}

// step runs f until the limit, or until Join's context or the group ends.
func (m *measurement) step(p *peer, f func(context.Context, *peer) error) error {
	ctx, cancel := context.WithTimeoutCause(m.ctx, m.Limit, fmt.Errorf("no answer in %v", m.Limit))
	defer cancel()
	go func() {
		select {
		case <-m.Group.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	defer context.AfterFunc(ctx, p.closeStreams)()
	if err := f(ctx, p); err != nil {
		p.closeStreams()
		return fmt.Errorf("with %s: %w", m.Group.Host(p.rank), cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// share waits for all ranks, and fills in the rounds with the results of those that led.
func (m *measurement) share(rounds []round, turns []turn, failure error) error {
	if m.ctx.Err() != nil {
		m.Group.Abort(context.Cause(m.ctx)) // or the others would take it for a failed probe
	}
	var results, payload wire.Message
	for _, t := range turns {
		if t.leads {
			results = results.Uint(uint64(min(t.result, maxScore-1)))
		}
	}
	if failure != nil {
		text := failure.Error()
		payload = payload.Text(text[:min(len(text), maxFailure)])
	} else if len(results) > 0 {
		payload = append(payload.Text(""), results...)
	}
	payloads, err := m.Group.Exchange(m.ctx, payload)
	if err != nil {
		return err
	}
	readers := make([]*wire.Reader, len(m.Ranks))
	for host, rank := range m.Ranks {
		readers[host] = wire.Read(payloads[rank])
		if len(payloads[rank]) == 0 {
			continue
		}
		if text := readers[host].Text(); text != "" {
			return fmt.Errorf("%w on %s, %s", ErrGaveUp, m.Group.Host(rank), text[:min(len(text), maxFailure)])
		}
	}
	for _, r := range rounds {
		for i, p := range r {
			r[i].score = int64(readers[p.a].Below(maxScore))
			if err := readers[p.a].Err(); err != nil {
				return fmt.Errorf("%w on %s: %w", ErrGaveUp, m.Group.Host(m.Ranks[p.a]), err)
			}
		}
	}
	return nil
}

func (p *peer) closeStreams() {
	_ = p.pings.Close() // these only end the reads at both ends
	_ = p.side.Close()
}

// close releases everything. It is gentle only so that no peer takes it for a fault.
func (m *measurement) close(gently bool) {
	ctx, cancel := context.WithTimeout(m.ctx, time.Second)
	defer cancel()
	if !gently {
		ctx = wait.Ended
	}
	var all sync.WaitGroup
	for _, p := range m.peers {
		all.Go(func() {
			if p.conn != nil {
				_ = p.conn.Close(ctx) // every result is in
			}
			p.closeStreams()
			m.Group.Withdraw(p.rank) // the job may never need this pair
		})
	}
	all.Wait()
	if m.pump != nil {
		_ = m.pump.parker.Close()
		m.pump = nil
	}
}
