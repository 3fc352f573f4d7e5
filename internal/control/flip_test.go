package control

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/simnet"
)

// noise flips a bit now and then, in either direction of a job's connections.
type noise struct {
	mu      sync.Mutex
	random  *rand.Rand
	spacing int // the mean number of bytes between flips
	next    int
	flips   int
}

func (n *noise) damage(p []byte) []byte {
	n.mu.Lock()
	defer n.mu.Unlock()
	for ; n.next < len(p); n.next += 1 + n.random.IntN(2*n.spacing) {
		p[n.next] ^= 1 << n.random.IntN(8)
		n.flips++
	}
	n.next -= len(p)
	return p
}

func (n *noise) count() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.flips
}

type noisyHost struct {
	*simnet.Host
	noise *noise
}

func (h noisyHost) Dial(ctx context.Context, addr netip.AddrPort) (net.Conn, error) {
	conn, err := h.Host.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	return noisyConn{conn, h.noise}, nil
}

type noisyConn struct {
	net.Conn
	noise *noise
}

func (c noisyConn) Write(p []byte) (int, error) { return c.Conn.Write(c.noise.damage(bytes.Clone(p))) }

func (c noisyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.noise.damage(p[:n])
	return n, err
}

func TestFlippedBitsAreRepaired(t *testing.T) {
	var atJoin, later int
	for seed := range seeds(20) {
		simulate(t, 4, func(c *cluster) {
			n := &noise{random: rand.New(rand.NewPCG(seed, 0)), spacing: 5000, next: int(seed) * 97}
			c.join(func(cfg *Config) {
				cfg.Network = noisyHost{c.hosts[cfg.Rank], n}
				cfg.PeerTimeout = DefaultPeerTimeout
			})
			joined := n.count()
			for n.count() < joined+10 && !c.Failed() {
				began := time.Now()
				c.wantWorking(c.groups)
				if took := time.Since(began); took > 5*time.Second {
					c.Errorf("seed %d: an exchange took %v", seed, took)
				}
			}
			time.Sleep(2 * DefaultPeerTimeout)
			c.wantHealthy(c.groups...)
			atJoin += joined
			later += n.count() - joined
		})
	}
	if atJoin == 0 {
		t.Error("no bit was flipped during start-up")
	}
	t.Logf("%d flips during start-up, and %d later", atJoin, later)
}
