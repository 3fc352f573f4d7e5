package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/weftccl/weft"
)

const (
	// railTimeout is how long a rail may take to connect, or stay silent.
	railTimeout = 10 * time.Second

	pings    = 200
	pingTime = 100 * time.Millisecond

	// A burst grows until it lasts burstTime. The best of those that do counts.
	burstTime  = 60 * time.Millisecond
	bursts     = 3
	firstBurst = 64 << 10
	maxBurst   = 16 << 30
	blockSize  = 16 << 20
)

// Measurement is one pair of hosts on one rail.
type Measurement struct {
	Rail          string     `json:"rail"`
	Hosts         [2]string  `json:"hosts"`
	Devices       [2]string  `json:"devices"`
	LatencyMicros float64    `json:"latency_us"`    // one way, for 8 bytes
	GBs           [2]float64 `json:"gbs"`           // from the first host, and back
	PredictedGBs  float64    `json:"predicted_gbs"` // the narrower end's path in its graph
	Error         string     `json:"error,omitempty"`
	Verdict       string     `json:"verdict,omitempty"` // "outlier" or "failed"
}

// measure joins the two hosts in a job of their own that has only this rail, so
// the figures are what weft really gets. A failure of the rail goes in the
// result; the error is for a failure of the main job.
func (j *job) measure(ctx context.Context, t trial, end int) (Measurement, error) {
	m := Measurement{
		Rail: t.Rail, Hosts: t.Hosts, Devices: [2]string{t.Ports[0].Name, t.Ports[1].Name},
		PredictedGBs: min(t.Ports[0].GBs, t.Ports[1].GBs),
	}
	store := &pairStore{ctx: ctx, comm: j.comm, peer: t.Ranks[1-end]}
	if end == 1 {
		store.receive()
		if store.err != nil || store.value == nil {
			return m, store.err
		}
	}
	pair, err := weft.Join(ctx, j.pairConfig(t.Ports[end], end, store))
	if end == 0 && !store.sent {
		store.send()
	}
	if err == nil {
		err = m.run(ctx, pair)
		_ = pair.Close() // The figures are in, or err says more.
	} else if errors.Is(err, context.DeadlineExceeded) {
		// The error itself speaks of the pair's ranks and settings, not the user's.
		err = fmt.Errorf("%s could not reach %s in %v", t.Hosts[1], t.Hosts[0], railTimeout)
	}
	if err != nil {
		m.Error = plain(err)
		m.GBs = [2]float64{}
	}
	return m, errors.Join(store.err, ctx.Err())
}

func (j *job) pairConfig(p port, end int, store weft.Store) weft.Config {
	cfg := j.cfg
	cfg.Rank, cfg.Size = end, 2
	cfg.Store = store
	cfg.Algo, cfg.Reproducible = "", false
	cfg.Timeout, cfg.PeerTimeout = railTimeout, railTimeout
	cfg.Transports = []string{p.Transport}
	cfg.Log = slog.New(slog.DiscardHandler)
	switch p.Transport {
	case "socket":
		cfg.SocketIfname = "=" + p.Name
	case "ib":
		cfg.IB.HCA = "=" + p.Name
	}
	return cfg
}

// pairStore carries a pair's one rendezvous key over the main job. Exactly one
// message passes, whatever happens to the pair: cancelling a call would break
// the main job.
type pairStore struct {
	ctx   context.Context
	comm  *weft.Comm
	peer  int
	value []byte // nil: the first end could not listen
	sent  bool
	err   error
}

func (s *pairStore) send() {
	s.sent = true
	s.err = carry(&s.value, func(buf []byte) error { return weft.Send(s.ctx, s.comm, buf, s.peer) })
}

func (s *pairStore) receive() {
	s.err = carry(&s.value, func(buf []byte) error { return weft.Recv(s.ctx, s.comm, buf, s.peer) })
}

func (s *pairStore) Set(_ context.Context, _ string, value []byte) error {
	if s.sent {
		return errors.New("the rendezvous was published twice")
	}
	s.value = bytes.Clone(value)
	s.send()
	return s.err
}

func (s *pairStore) Get(context.Context, string) ([]byte, error) { return bytes.Clone(s.value), nil }

func (m *Measurement) run(ctx context.Context, pair *weft.Comm) error {
	p := prober{ctx, pair, 1 - pair.Rank(), bytes.Repeat([]byte{0x5A}, blockSize)}
	var err error
	if pair.Rank() == 1 {
		if err = p.serve(); err == nil {
			m.GBs[1], err = p.bandwidth()
		}
	} else if m.LatencyMicros, err = p.latency(); err == nil {
		if m.GBs[0], err = p.bandwidth(); err == nil {
			err = p.serve()
		}
	}
	if err != nil {
		return err
	}
	return weft.Broadcast(ctx, pair, m.GBs[1:], 1)
}

// prober asks for rounds, which its peer serves: a number of bytes, those bytes
// in blocks, and an answer. A negative number ends the rounds.
type prober struct {
	ctx   context.Context
	comm  *weft.Comm
	peer  int
	block []byte
}

func (p prober) round(length int64) (time.Duration, error) {
	header, start := []int64{length}, time.Now()
	err := weft.Send(p.ctx, p.comm, header, p.peer)
	for left := length; left > 0 && err == nil; left -= blockSize {
		err = weft.Send(p.ctx, p.comm, p.block[:min(left, blockSize)], p.peer)
	}
	if err == nil && length >= 0 {
		err = weft.Recv(p.ctx, p.comm, header, p.peer)
	}
	return time.Since(start), err
}

func (p prober) serve() error {
	for header := []int64{0}; ; {
		err := weft.Recv(p.ctx, p.comm, header, p.peer)
		if err != nil || header[0] < 0 {
			return err
		}
		for left := header[0]; left > 0 && err == nil; left -= blockSize {
			err = weft.Recv(p.ctx, p.comm, p.block[:min(left, blockSize)], p.peer)
		}
		if err == nil {
			err = weft.Send(p.ctx, p.comm, header, p.peer)
		}
		if err != nil {
			return err
		}
	}
}

// latency takes a low percentile, which other work on the hosts disturbs least.
func (p prober) latency() (micros float64, err error) {
	if _, err := p.round(0); err != nil { // It makes the connections.
		return 0, err
	}
	var times []time.Duration
	for start := time.Now(); len(times) < pings && (len(times) < 10 || time.Since(start) < pingTime); {
		took, err := p.round(0)
		if err != nil {
			return 0, err
		}
		times = append(times, took)
	}
	slices.Sort(times)
	return times[len(times)/10].Seconds() * 1e6 / 2, nil
}

func (p prober) bandwidth() (gbs float64, err error) {
	for length, counted := int64(firstBurst), 0; counted < bursts; {
		took, err := p.round(length)
		if err != nil {
			return 0, err
		}
		if took < burstTime && length < maxBurst {
			length *= 2
			counted = 0
			continue
		}
		gbs = max(gbs, float64(length)/took.Seconds()/1e9)
		counted++
	}
	_, err = p.round(-1)
	return gbs, err
}
