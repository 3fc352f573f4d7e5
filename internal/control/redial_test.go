package control

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/simnet"
)

// slowNetwork counts a job's dials, and makes its round trips take as long as they
// do between ranks that are starved of processor time.
type slowNetwork struct {
	dials     atomic.Int64
	roundTrip atomic.Int64 // a time.Duration
}

type slowHost struct {
	*simnet.Host
	*slowNetwork
}

func (h slowHost) Dial(ctx context.Context, addr netip.AddrPort) (net.Conn, error) {
	h.dials.Add(1)
	conn, err := h.Host.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	return bufferedConn{conn, bufio.NewReader(slowConn{conn, h.slowNetwork})}, nil
}

// bufferedConn takes all that has arrived in one read, so that it is delayed once.
type bufferedConn struct {
	net.Conn
	in *bufio.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.in.Read(p) }

type slowConn struct {
	net.Conn
	*slowNetwork
}

func (c slowConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	for began := time.Now(); err == nil && time.Since(began) < time.Duration(c.roundTrip.Load()); {
		time.Sleep(100 * time.Millisecond)
	}
	return n, err
}

// joinSlowly joins the ranks with the default peer timeout.
func (c *cluster) joinSlowly() *slowNetwork {
	s := new(slowNetwork)
	c.join(func(cfg *Config) {
		cfg.PeerTimeout = DefaultPeerTimeout
		cfg.Network = slowHost{c.hosts[cfg.Rank], s}
	})
	return s
}

// starve has the ranks talk for a while with slow round trips, and returns how
// often they dialled.
func (c *cluster) starve(s *slowNetwork, roundTrip, length time.Duration) int64 {
	before := s.dials.Load()
	s.roundTrip.Store(int64(roundTrip))
	for began := time.Now(); time.Since(began) < length && !c.Failed(); {
		c.wantWorking(c.groups)
	}
	s.roundTrip.Store(0)
	return s.dials.Load() - before
}

// loseRail cuts one rail, and returns how long a message from rank 0 to 1 then takes.
func (c *cluster) loseRail(lost int) time.Duration {
	c.net.Cut(func(a, _ netip.Addr) bool { _, rail := simnet.Place(a); return rail == lost })
	began := time.Now()
	_, _ = c.groups[0].Stream(1, 0).Write([]byte{1})
	if _, err := io.ReadFull(c.groups[1].Stream(0, 0), make([]byte, 1)); err != nil {
		c.Error(err)
	}
	return time.Since(began)
}

func TestSlowAnswersStopCausingDials(t *testing.T) {
	for _, roundTrip := range []time.Duration{1500 * time.Millisecond, 3 * time.Second} {
		simulate(t, 8, func(c *cluster) {
			s := c.joinSlowly()
			// Without a back-off, each of the 12 links dials about 90 times a minute.
			if dials := c.starve(s, roundTrip, 5*time.Minute); dials == 0 || dials > 250 {
				c.Errorf("%d dials in five minutes of %v round trips", dials, roundTrip)
			}
		})
	}
}

func TestBackingOffKeepsTheDetectionTimes(t *testing.T) {
	backedOff := func(f func(c *cluster)) {
		simulate(t, 2, func(c *cluster) {
			c.starve(c.joinSlowly(), 8*time.Second, 2*time.Minute)
			f(c)
		})
	}
	backedOff(func(c *cluster) {
		c.hosts[1].Kill()
		time.Sleep(time.Second)
		c.wantBlame(c.groups, 1, "process ended")
	})
	backedOff(func(c *cluster) {
		if took := c.loseRail(0); took < 2*time.Second || took > 5*time.Second {
			c.Errorf("a link that had backed off took %v to move", took)
		}
		// A rail that was really lost is no reason to wait longer for the next.
		for flap := 1; flap < 5; flap++ {
			if took := c.loseRail(flap % 2); took > 1500*time.Millisecond {
				c.Errorf("flap %d took %v", flap, took)
			}
		}
	})
	backedOff(func(c *cluster) {
		time.Sleep(40 * time.Second)
		if took := c.loseRail(0); took > 1500*time.Millisecond {
			c.Errorf("after 40 s of prompt answers, a link took %v to move", took)
		}
	})
}

// A rank that has been told of a peer's death hangs up on it, even if it lives.
func TestARankThatIsHungUpOnDialsSlowly(t *testing.T) {
	for _, dropped := range []int{0, 1} {
		simulate(t, 2, func(c *cluster) {
			s := c.joinSlowly()
			before := s.dials.Load()
			c.groups[1-dropped].job.Node.Died(dropped, errors.New("a false report"))
			time.Sleep(10 * time.Second)
			if dials := s.dials.Load() - before; dials > 60 {
				c.Errorf("rank %d dialled %d times in 10 s", dropped, dials)
			}
		})
	}
}
