package control

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/simnet"
)

// fullHost has no descriptor to accept with, once full is set.
type fullHost struct {
	*simnet.Host
	full *atomic.Bool
}

type fullListener struct {
	net.Listener
	full *atomic.Bool
}

func (h fullHost) Listen(ctx context.Context, addr netip.AddrPort) (net.Listener, error) {
	l, err := h.Host.Listen(ctx, addr)
	return fullListener{l, h.full}, err
}

func (l fullListener) Accept() (net.Conn, error) {
	if l.full.Load() {
		return nil, syscall.EMFILE
	}
	return l.Listener.Accept()
}

func TestARankThatCannotAcceptIsNamed(t *testing.T) {
	simulate(t, 2, func(c *cluster) {
		var full atomic.Bool
		c.join(func(cfg *Config) {
			if cfg.Rank == 1 {
				cfg.Network = fullHost{c.hosts[1], &full}
			}
		})
		full.Store(true)
		c.net.Reset(func(int, int) bool { return true })
		time.Sleep(testPeerTimeout / 2)
		c.wantBlame(c.groups, 1, "cannot accept", "ulimit -n")
	})
}
