package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// headStart is how long each address is tried before the next joins in.
	headStart = 100 * time.Millisecond

	connectTimeout   = 2 * time.Second
	handshakeTimeout = 10 * time.Second

	// refusalWindow is how long a port must keep refusing before its owner counts
	// as gone. One refusal may be a firewall resetting connections.
	refusalWindow = 300 * time.Millisecond
)

// ErrRefused says that the host answers, but the rank does not listen there.
var ErrRefused = errors.New("it is not listening")

// Target is a listener to reach over any of its addresses.
type Target struct {
	Addrs []netip.AddrPort
	Key   secure.Key
	Claim []byte

	// Known is an address of the target's that has worked. Another might belong
	// to a different machine from here, so its refusal alone proves nothing.
	Known netip.Addr

	// Patience, if set, returns how long refusals must last before Reach gives up.
	Patience func() time.Duration

	// Failed, if set, hears what has been tried whenever an attempt fails.
	Failed func(tried error)
}

type attempt struct {
	index int
	conn  net.Conn
	err   error
}

// Reach races the target's addresses, and keeps trying each, until one passes
// the handshake. It gives up when ctx ends, when the target turns out to be
// gone (ErrRefused), or when this process stays out of descriptors. The error
// lists what was tried.
func Reach(ctx context.Context, network Network, t Target) (net.Conn, error) {
	if len(t.Addrs) == 0 {
		return nil, errors.New("it has no address that this host can use")
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	attempts := make(chan attempt)
	var handshakes atomic.Int32
	for i := range t.Addrs {
		wg.Go(func() { t.keepTrying(ctx, network, i, &handshakes, attempts) })
	}
	tried := &triedError{addrs: t.Addrs, errs: make([]error, len(t.Addrs))}
	since := make([]time.Time, len(t.Addrs)) // when each address's run of final errors began
	for {
		var a attempt
		select {
		case a = <-attempts:
		case <-ctx.Done():
			return nil, tried
		}
		if a.err == nil {
			return a.conn, nil
		}
		tried = &triedError{t.Addrs, slices.Clone(tried.errs)}
		tried.errs[a.index] = a.err
		if t.Failed != nil {
			t.Failed(tried)
		}
		starved := errors.Is(a.err, syscall.EMFILE)
		if !starved && !refused(a.err) {
			since[a.index] = time.Time{}
			continue
		}
		if since[a.index].IsZero() {
			since[a.index] = time.Now()
		}
		lasted := time.Since(since[a.index])
		if starved && lasted > time.Second {
			return nil, a.err
		}
		proof := t.Addrs[a.index].Addr() == t.Known || !slices.ContainsFunc(since, time.Time.IsZero)
		if !starved && proof && handshakes.Load() == 0 && lasted >= t.patience() {
			return nil, fmt.Errorf("%w (%w)", ErrRefused, tried)
		}
	}
}

func (t *Target) patience() time.Duration {
	if t.Patience == nil {
		return refusalWindow
	}
	return t.Patience()
}

// refused reports whether nobody, or somebody else, has the port.
func refused(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) ||
		errors.Is(err, secure.ErrUnknown) || errors.Is(err, secure.ErrNotWeft) || errors.Is(err, secure.ErrWrongKey)
}

func (t *Target) keepTrying(ctx context.Context, network Network, index int, handshakes *atomic.Int32, out chan<- attempt) {
	wait := time.Duration(index) * headStart
	for failures := 0; Sleep(ctx, wait); failures++ {
		conn, err := t.try(ctx, network, t.Addrs[index], handshakes)
		if ctx.Err() == nil {
			select {
			case out <- attempt{index, conn, err}:
				if err == nil {
					return
				}
				wait = min(time.Duration(failures+1)*10*time.Millisecond, time.Second)
				continue
			case <-ctx.Done():
			}
		}
		if err == nil {
			_ = conn.Close()
		}
	}
}

func (t *Target) try(ctx context.Context, network Network, addr netip.AddrPort, handshakes *atomic.Int32) (net.Conn, error) {
	dialCtx, cancel := context.WithTimeout(ctx, connectTimeout)
	conn, err := network.Dial(dialCtx, addr)
	cancel()
	if err != nil {
		return nil, err
	}
	handshakes.Add(1)
	defer handshakes.Add(-1)
	ctx, cancel = context.WithTimeoutCause(ctx, handshakeTimeout, errors.New("it connects, but does not answer"))
	defer cancel()
	if err := secure.Prove(ctx, conn, t.Key, t.Claim); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// triedError holds the latest error from each address.
type triedError struct {
	addrs []netip.AddrPort
	errs  []error
}

func (e *triedError) Error() string {
	parts := make([]string, len(e.addrs))
	for i, err := range e.errs {
		if op := (*net.OpError)(nil); errors.As(err, &op) && !errors.Is(err, syscall.EMFILE) {
			err = op.Err // the rest repeats the address
		} else if err == nil {
			err = errors.New("no answer")
		}
		parts[i] = fmt.Sprintf("%s: %v", e.addrs[i], err)
	}
	return "tried " + strings.Join(parts, "; ")
}

func (e *triedError) Is(target error) bool {
	return slices.ContainsFunc(e.errs, func(err error) bool { return errors.Is(err, target) })
}

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		timer := time.NewTimer(d)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
