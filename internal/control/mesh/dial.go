package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/secure"
)

// refusalWindow is how long a port must keep refusing before that is reported. One
// refusal may be a firewall resetting connections.
const refusalWindow = 300 * time.Millisecond

// errRefused says that the rank does not listen, or that a firewall says so.
var errRefused = errors.New("it is not listening, or a firewall rejects its traffic")

// retryFunc hears what has been tried, and for how long the rank has refused, which
// is negative if it does not. It may say no only to a rank that refuses.
type retryFunc func(tried error, refusedFor time.Duration) bool

// reach dials a rank until ctx ends, this process has been out of descriptors for
// too long, or retry says no (errRefused).
//
// Known is an address of the rank's that has worked. Another might belong to a
// different machine from here, so its refusal counts only if all refuse.
func (n *Node) reach(ctx context.Context, rank int, addrs []netip.AddrPort, known netip.Addr, retry retryFunc) (net.Conn, error) {
	const exhaustedAfter = 100 * time.Millisecond // other code may hold a descriptor only briefly
	var gone bool
	var noDescriptorsSince time.Time
	target := n.target(rank, addrs)
	target.Retry = func(tried secure.DialError) bool {
		allRefuse := !slices.ContainsFunc(tried, func(a secure.Attempt) bool { return !a.Refused })
		refusedFor := time.Duration(-1)
		for _, a := range tried {
			if a.Refused && (allRefuse || a.Addr.Addr() == known) {
				refusedFor = max(refusedFor, a.RefusedFor)
			}
		}
		gone = !retry(tried, refusedFor)
		if !errors.Is(tried, syscall.EMFILE) {
			noDescriptorsSince = time.Time{}
			return !gone
		}
		noDescriptorsSince = cmp.Or(noDescriptorsSince, time.Now())
		return !gone && time.Since(noDescriptorsSince) <= exhaustedAfter
	}
	conn, _, err := secure.Dial(ctx, target)
	if gone {
		return nil, fmt.Errorf("%w (%w)", errRefused, err)
	}
	return conn, err
}

// target names one rank of this job, so that whoever has its port next says no.
func (n *Node) target(rank int, addrs []netip.AddrPort) secure.Target {
	job := secure.Derive(n.cfg.Key, "job name")
	t := Target(n.cfg.Network, Dialable(addrs, n.addrs), n.cfg.Key, wire.Message(job[:8]).Int(rank))
	t.Log = n.cfg.Log
	return t
}

// Target returns a target to dial over network.
func Target(network Network, addrs []netip.AddrPort, key secure.Key, claim []byte) secure.Target {
	connect := func(ctx context.Context, index int) (net.Conn, error) { return network.Dial(ctx, addrs[index]) }
	return secure.Target{Addrs: addrs, Key: key, Claim: claim, Connect: connect}
}

// Call sends one request to a rank and returns its answer, over a connection
// that it does not keep. It tries until ctx ends or the rank keeps refusing.
func (n *Node) Call(ctx context.Context, rank int, addrs []netip.AddrPort, request []byte) ([]byte, error) {
	request = append(wire.Message{}.Int(openCall), request...)
	for {
		conn, err := n.reach(ctx, rank, addrs, netip.Addr{}, func(_ error, refusedFor time.Duration) bool { return refusedFor < refusalWindow })
		if err != nil {
			return nil, err
		}
		answer, err := RoundTrip(ctx, conn, request)
		_ = conn.Close()
		if err == nil || !secure.Sleep(ctx, 10*time.Millisecond) {
			return answer, err
		}
	}
}

// RoundTrip sends one message and waits for one. It closes conn if ctx ends.
func RoundTrip(ctx context.Context, conn net.Conn, request []byte) ([]byte, error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(3 * RequestTimeout))
	if err := wire.WriteFrame(conn, request); err != nil {
		return nil, err
	}
	return wire.ReadFrame(conn, maxFrame)
}

// CloseAll closes listeners or servers, whose errors leave nothing to do.
func CloseAll[T io.Closer](all []T) {
	for _, c := range all {
		_ = c.Close()
	}
}
