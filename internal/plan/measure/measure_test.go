package measure

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/socket"
)

// fault changes how rank 2 connects to rank 3.
type fault func(ctx context.Context, g *control.Group, connect func() (transport.Conn, error)) (transport.Conn, error)

// runWith measures four hosts over loopback, beside a fifth rank that does not probe. It
// returns each rank's error, and that of an exchange afterwards.
func runWith(ctx context.Context, t *testing.T, limit time.Duration, f fault) (errs, later []error) {
	// On a machine that is too busy for short round trips, no rate is probed.
	for range 10 {
		reached := false
		errs, later = runOnce(ctx, t, limit, func(ctx context.Context, g *control.Group, connect func() (transport.Conn, error)) (transport.Conn, error) {
			reached = true
			return f(ctx, g, connect)
		})
		if reached {
			return errs, later
		}
	}
	t.Fatalf("ranks 2 and 3 never connected: %v", errs)
	return nil, nil
}

func runOnce(ctx context.Context, t *testing.T, limit time.Duration, f fault) (errs, later []error) {
	const size = 5
	errs, later = make([]error, size), make([]error, size)
	store, log := new(testrank.Store), slog.New(slog.DiscardHandler)
	groups := make([]*control.Group, size)
	testrank.Each(size, func(rank int) {
		g, err := control.Join(t.Context(), control.Config{Rank: rank, Size: size, Addr: "127.0.0.1:1", Store: store, Host: fmt.Sprint("host", rank), Log: log})
		if err != nil {
			t.Error(err)
			return
		}
		groups[rank] = g
		t.Cleanup(func() { _ = g.Close() })
	})
	if t.Failed() {
		t.FailNow()
	}
	testrank.Each(size, func(rank int) {
		g := groups[rank]
		registry, err := transport.Open(t.Context(), transport.Env{Log: log, Loopback: true}, []transport.Transport{socket.New(socket.Options{})}, nil)
		if err != nil {
			t.Error(err)
			g.Abort(err)
			return
		}
		defer registry.Close()
		var n Network
		n, errs[rank] = Run(ctx, Job{Group: g, Ranks: []int{0, 1, 2, 3}, Limit: limit,
			Connect: func(ctx context.Context, peer int, side io.ReadWriter) (transport.Conn, error) {
				connect := func() (transport.Conn, error) {
					key := g.Key(fmt.Sprint(min(rank, peer), max(rank, peer)))
					conn, _, err := registry.Connect(ctx, transport.Link{Side: side, First: rank < peer, Key: key})
					return conn, err
				}
				if rank == 2 && peer == 3 {
					return f(ctx, g, connect)
				}
				return connect()
			}})
		if !n.Flat() {
			t.Errorf("rank %d found %v", rank, n)
		}
		_, later[rank] = g.Exchange(ctx, nil)
	})
	return errs, later
}

// stuck is a connection that sends nothing, and calls a function when asked to.
type stuck struct {
	transport.Conn
	onSend func()
}

func (s stuck) Send(*transport.Request) { s.onSend() }

func stuckThen(onSend func(*control.Group)) fault {
	return func(_ context.Context, g *control.Group, connect func() (transport.Conn, error)) (transport.Conn, error) {
		conn, err := connect()
		if err != nil {
			return nil, err
		}
		return stuck{conn, func() { onSend(g) }}, nil
	}
}

func TestAFailedProbeEndsAlikeOnAllRanks(t *testing.T) {
	for name, f := range map[string]fault{
		"no connection": func(context.Context, *control.Group, func() (transport.Conn, error)) (transport.Conn, error) {
			return nil, errors.New(strings.Repeat("no way ", 1000))
		},
		"a connection that never comes": func(ctx context.Context, _ *control.Group, _ func() (transport.Conn, error)) (transport.Conn, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		},
		"a connection that passes nothing": stuckThen(func(*control.Group) {}),
		"a request for too much": func(ctx context.Context, _ *control.Group, connect func() (transport.Conn, error)) (transport.Conn, error) {
			conn, err := connect()
			if err == nil {
				r := &transport.Request{Tag: 1 << 40}
				conn.Send(r)
				_ = wait.Finish(ctx, conn, r) // the probe fails either way
			}
			return conn, err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			errs, later := runWith(t.Context(), t, time.Second, f)
			for rank, err := range errs {
				if !errors.Is(err, ErrGaveUp) || err.Error() != errs[0].Error() || len(err.Error()) > 2*maxFailure || later[rank] != nil {
					t.Errorf("rank %d: %v; afterwards: %v", rank, err, later[rank])
				}
			}
		})
	}
}

func TestAProbeEndsWithItsGroup(t *testing.T) {
	errs, _ := runWith(t.Context(), t, time.Hour, stuckThen(func(g *control.Group) { g.Abort(errors.New("gone for good")) }))
	for rank, err := range errs {
		if err == nil || errors.Is(err, ErrGaveUp) || !strings.Contains(err.Error(), "gone for good") {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
}

func TestAProbeEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	errs, _ := runWith(ctx, t, time.Hour, stuckThen(func(*control.Group) { cancel() }))
	for rank, err := range errs {
		if err == nil || errors.Is(err, ErrGaveUp) || !strings.Contains(err.Error(), "canceled") {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
}
