package secure

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftccl/weft/internal/testing/simnet"
)

func TestDialRacesAndRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := simnet.New(2)
		network.Cut(func(a, _ netip.Addr) bool { return a == simnet.Addr(0, 0) })
		target := Target{Key: NewKey(), Addrs: []netip.AddrPort{netip.AddrPortFrom(simnet.Addr(0, 0), 1), netip.AddrPortFrom(simnet.Addr(0, 1), 1)}}
		target.Connect = func(ctx context.Context, i int) (net.Conn, error) { return network.Host(1).Dial(ctx, target.Addrs[i]) }
		_, _, err := Dial(t.Context(), target)
		if tried, _ := errors.AsType[DialError](err); len(tried) != 2 || tried[0].Refused || !tried[1].Refused || !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("with one address silent and one refusing: %v", err)
		}

		var server *Server
		target.Retry = func(tried DialError) bool {
			if tried[1].RefusedFor > time.Second && server == nil {
				l, _ := network.Host(0).Listen(t.Context(), target.Addrs[1])
				server = Serve(l, ServerConfig{Lookup: func([]byte) (Key, bool) { return target.Key, true }, Admit: func(net.Conn, []byte) {}})
			}
			return true
		}
		began := time.Now()
		if _, index, err := Dial(t.Context(), target); err != nil || index != 1 || time.Since(began) >= 2*time.Second {
			t.Errorf("a late listener: address %d after %v: %v", index, time.Since(began), err)
		}
		_ = server.Close()
	})
}

func TestRetryBacksOffAndKeepsTheLastError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 12*time.Second)
		defer cancel()
		tries := 0
		err := Retry(ctx, Backoff{time.Second, 4 * time.Second}, func() (bool, error) {
			tries++ // at 0, 1, 3, 7 and 11 s
			return false, ErrUnknown
		})
		if tries != 5 || !errors.Is(err, ErrUnknown) || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%d tries: %v", tries, err)
		}
	})
}
