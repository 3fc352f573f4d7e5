package secure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/host/forkfd"
)

// headStart is how long each address is tried before the next joins in.
const headStart = 100 * time.Millisecond

var redial = Backoff{Min: 10 * time.Millisecond, Max: 250 * time.Millisecond}

// Target is a listener to reach over any of its addresses, best first.
type Target struct {
	Addrs []netip.AddrPort
	Key   Key
	Claim []byte

	// Connect, if set, replaces [Connect] to Addrs[index].
	Connect func(ctx context.Context, index int) (net.Conn, error)

	// The kernel answers quickly even on a busy host, and the peer may not, so each
	// has its own limit. They default to 2 s and 10 s.
	ConnectTimeout, HandshakeTimeout time.Duration

	// Retry, if set, keeps every address being tried, with a back-off, until it
	// returns false. It is asked after each failure, unless a handshake is under
	// way. Without it, each address is tried once.
	Retry func(DialError) bool

	// Log, if set, hears of a path that needs smaller packets.
	Log *slog.Logger
}

// Attempt is the latest try at one address.
type Attempt struct {
	Addr      netip.AddrPort
	Err       error // nil if no try has ended
	Connected bool  // Err is from the handshake

	// Refused says that nobody, or somebody else, has the port. RefusedFor is for
	// how long every try had found that, when this one ended.
	Refused    bool
	RefusedFor time.Duration
}

// DialError lists what was tried, in the order of Target.Addrs.
type DialError []Attempt

func (e DialError) Error() string {
	parts := make([]string, len(e))
	for i, a := range e {
		err := cmp.Or(a.Err, errors.New("no answer"))
		if op, ok := err.(*net.OpError); ok { //nolint:errorlint // a wrapper may add a remedy
			err = op.Err // the rest repeats the address
		}
		parts[i] = fmt.Sprintf("%s: %v", a.Addr, err)
	}
	return "tried " + strings.Join(parts, "; ")
}

// Is reports whether any address failed with target.
func (e DialError) Is(target error) bool {
	return slices.ContainsFunc(e, func(a Attempt) bool { return errors.Is(a.Err, target) })
}

// Unreachable reports whether every address has been tried, and none led to the
// listener. A listener that is only slow does not count.
func (e DialError) Unreachable() bool {
	return !slices.ContainsFunc(e, func(a Attempt) bool {
		return a.Err == nil || OutOfDescriptors(a.Err) || a.Connected && !a.Refused && !errors.Is(a.Err, ErrLargePackets)
	})
}

// Dial races the target's addresses. It returns the first connection to pass the
// handshake, a [*Conn], and the index of its address. Unless there is no address,
// its error is a DialError, even when ctx has ended.
func Dial(ctx context.Context, t Target) (_ net.Conn, index int, _ error) {
	if len(t.Addrs) == 0 {
		return nil, 0, errors.New("it has no address that this host can use")
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	r := &race{Target: t, results: make(chan result)}
	tried := make(DialError, len(t.Addrs))
	for i, addr := range t.Addrs {
		tried[i].Addr = addr
		wg.Go(func() { r.run(ctx, i) })
	}
	for failures := 0; t.Retry != nil || failures < len(t.Addrs); failures++ {
		select {
		case res := <-r.results:
			if res.Err == nil {
				return res.conn, res.index, nil
			}
			tried[res.index] = res.Attempt
			if t.Retry != nil && r.handshakes.Load() == 0 && !t.Retry(slices.Clone(tried)) {
				return nil, 0, tried
			}
		case <-ctx.Done():
			return nil, 0, tried
		}
	}
	return nil, 0, tried
}

type race struct {
	Target
	results    chan result
	handshakes atomic.Int32 // under way
}

type result struct {
	Attempt
	index int
	conn  net.Conn
}

// run tries one address, and reports each outcome.
func (r *race) run(ctx context.Context, index int) {
	var firstRefusal time.Time
	res := result{Attempt: Attempt{Addr: r.Addrs[index]}, index: index}
	pause := time.Duration(index) * headStart
	for n := 0; Sleep(ctx, pause); n++ {
		res.conn, res.Connected, res.Err = r.tryFitting(ctx, index)
		refused := Rejected(res.Err) || errors.Is(res.Err, syscall.ECONNREFUSED)
		if !refused || !res.Refused {
			firstRefusal = time.Now()
		}
		res.Refused = refused
		res.RefusedFor = time.Since(firstRefusal)
		if res.Err != nil && ctx.Err() != nil {
			return // keep the error before this one, which says more
		}
		select {
		case r.results <- res:
		case <-ctx.Done():
			if res.Err == nil {
				_ = res.conn.Close()
			}
		}
		if res.Err == nil || r.Retry == nil {
			return
		}
		pause = redial.Pause(n)
	}
}

func (r *race) try(ctx context.Context, index int) (conn net.Conn, connected bool, err error) {
	connecting, cancel := context.WithTimeout(ctx, cmp.Or(r.ConnectTimeout, 2*time.Second))
	defer cancel()
	if r.Connect != nil {
		conn, err = r.Connect(connecting, index)
	} else {
		conn, err = Connect(connecting, r.Addrs[index].String())
	}
	if err != nil {
		return nil, false, err
	}
	r.handshakes.Add(1)
	defer r.handshakes.Add(-1)
	proving, cancel := context.WithTimeoutCause(ctx, cmp.Or(r.HandshakeTimeout, handshakeTimeout), errors.New("it connects, but does not answer"))
	defer cancel()
	forkfd.Mark(conn)
	var proved *Conn
	err = WithContext(proving, conn, func() (err error) {
		proved, err = proveTLS(conn, r.Key, r.Claim)
		return err
	})
	if err != nil {
		_ = conn.Close()
		return nil, true, err
	}
	return proved, true, nil
}

// Connect opens a plain TCP connection to host:port. The source port that the
// kernel picks may be the rendezvous port. With SO_REUSEADDR, rank 0 can listen
// there all the same, during the connection and its minute in TIME_WAIT.
func Connect(ctx context.Context, address string) (net.Conn, error) {
	dialer := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) {
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
			LimitSegments(ctx, fd)
		})
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err == nil && conn.LocalAddr().String() == conn.RemoteAddr().String() {
		// Nobody listens there, and the socket has connected to itself.
		_ = conn.Close()
		return nil, syscall.ECONNREFUSED
	}
	return conn, err
}
