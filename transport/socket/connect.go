package socket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

// linkID tells a listener which end of which connection a stream is for.
type linkID [16]byte

// Connect swaps offers. The First end then dials, and tells the other how it went.
func (e *endpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	mine := offer{NICs: e.nicsFor(link), Streams: e.opts.Streams, Coalesces: canCoalesce}
	if !e.loopback && !link.SameHost && e.nics[0].Addrs[0].At.Addr().IsLoopback() {
		mine.NICs = nil
	}
	if link.First {
		if err := wire.WriteJSON(link.Side, mine); err != nil {
			return nil, fmt.Errorf("sending this end's addresses: %w", err)
		}
	}
	var theirs offer
	if err := wire.ReadJSON(link.Side, maxSideMessage, &theirs); err != nil {
		return nil, fmt.Errorf("waiting for the peer's addresses: %w", err)
	}
	if err := theirs.check(); err != nil {
		return nil, err
	}
	c := e.newConn(link, mine, theirs)
	connect := c.awaitDial
	if link.First {
		connect = c.dialAndReport
	}
	if err := connect(ctx, link.Side, mine); err != nil {
		c.release()
		return nil, err
	}
	if c.flags != nil {
		_ = c.flags.segment.CloseFile() // the mapping is enough
	}
	return c, nil
}

// nicsFor returns the endpoint's NICs, with Near set on those that should carry the link.
func (e *endpoint) nicsFor(link transport.Link) []nic {
	nics := slices.Clone(e.nics)
	for i, chosen := range link.Chosen(e.devices[:len(nics)]) {
		nics[i].Near = chosen
	}
	return nics
}

func (e *endpoint) newConn(link transport.Link, mine, theirs offer) *conn {
	id, peerID := secure.Derive(link.Key, "socket dialler"), secure.Derive(link.Key, "socket listener")
	if !link.First {
		id, peerID = peerID, id
	}
	c := &conn{
		e: e, id: linkID(id[:]), peerID: linkID(peerID[:]), key: secure.Derive(link.Key, "socket stream"),
		name: link.Peer, dials: link.First,
		local: mine, remote: theirs, paths: findPaths(mine.NICs, theirs.NICs, kernelRoutes{}),
		meters: make([]meter, len(e.nics)), wake: make(chan struct{}, 1),
	}
	c.tx.resend.budget = &e.memory
	c.life, c.stop = context.WithCancel(e.life)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.conns[c.id] = c
	return c
}

func (c *conn) dialAndReport(ctx context.Context, side io.ReadWriter, mine offer) error {
	var err error
	switch {
	case len(mine.NICs) == 0 || len(c.remote.NICs) == 0:
		err = errors.New("one end has only loopback, and the other is on another host; " +
			"bring up an interface, or name one in WEFT_SOCKET_IFNAME")
	case len(c.paths) == 0:
		err = fmt.Errorf("no route between %s and %s; give both hosts addresses of one family that differ",
			describe(mine.NICs), describe(c.remote.NICs))
	default:
		err = c.firstSession(ctx)
	}
	if err == nil && c.remote.CloseFlags {
		c.logNoSplice(c.fetchCloseFlags(ctx))
	}
	var failure string
	if err != nil {
		failure = fmt.Sprintf("%.4000v", err) // well within maxSideMessage, however it is escaped
	}
	return cmp.Or(err, wire.WriteJSON(side, failure))
}

func (c *conn) awaitDial(_ context.Context, side io.ReadWriter, mine offer) error {
	if useVmsplice && len(c.paths) == 1 && c.paths[0].addrs[0].local() {
		offered, err := c.offerCloseFlags()
		c.logNoSplice(err)
		if err == nil {
			defer offered.Close()
			mine.CloseFlags = true
		}
	}
	if err := wire.WriteJSON(side, mine); err != nil {
		return fmt.Errorf("sending this end's addresses: %w", err)
	}
	var failure string
	if err := wire.ReadJSON(side, maxSideMessage, &failure); err != nil {
		return fmt.Errorf("waiting for the peer to dial: %w", err)
	}
	if failure != "" {
		return fmt.Errorf("%s reports: %s", c.name, failure)
	}
	return nil
}

func (c *conn) logNoSplice(cause error) {
	if cause != nil {
		c.e.log.Debug("socket: long messages will be copied, not spliced", "peer", c.name, "cause", cause)
	}
}

// firstSession gives up soon on a peer that no path reaches, and much later on
// one that answers but is slow or keeps being reset.
func (c *conn) firstSession(ctx context.Context) error {
	const (
		unreachableTries = 3
		slowPeerLimit    = time.Minute
	)
	start := time.Now()
	unreachable := 0
	return withRemedy(secure.Retry(ctx, redial, func() (done bool, _ error) {
		err := c.establish(ctx, timeouts{connect: time.Second << unreachable, handshake: 20 * time.Second})
		if failed, ok := errors.AsType[dialError](err); ok && !failed.answered() && ctx.Err() == nil {
			unreachable++
		}
		return err == nil || unreachable == unreachableTries || time.Since(start) > slowPeerLimit || outOfDescriptors(err), err
	}))
}

func outOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func withRemedy(err error) error {
	if outOfDescriptors(err) {
		return fmt.Errorf("%w; raise the limit with `ulimit -n`", err)
	}
	return err
}
