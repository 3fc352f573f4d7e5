package socket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

// linkID tells a listener which end of which connection a stream is for.
type linkID [16]byte

// Connect swaps offers. One end then dials, and tells the other how it went. That is
// the First, unless only the other is behind a NAT.
func (e *endpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	mine := offer{NICs: e.nicsFor(link), Stack: netif.Stack(), Streams: e.opts.Streams, Encrypt: e.encrypt, Coalesces: canCoalesce}
	if canShare {
		mine.Workers = min(cmp.Or(e.opts.Workers, link.Workers), transport.MaxWorkers)
	}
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
	if theirs.Encrypt != mine.Encrypt {
		if !link.First {
			_ = wire.WriteJSON(link.Side, mine) // so that it can say the same
		}
		return nil, &transport.SettingError{
			Name: "WEFT_ENCRYPT", Value: mine.Encrypt.String(),
			Err: fmt.Errorf("it is %q at %s; give every rank the same", theirs.Encrypt, link.Peer),
		}
	}
	if !link.SameHost && mine.behindNAT() != theirs.behindNAT() && mine.behindNAT() != link.First {
		if err := swapRoles(&link, mine); err != nil {
			return nil, err
		}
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

// swapRoles makes the other end the First. The listener sends its offer again, which
// as ever says that it is ready.
func swapRoles(link *transport.Link, mine offer) error {
	link.First = !link.First
	if !link.First {
		return nil
	}
	if err := wire.WriteJSON(link.Side, mine); err != nil {
		return fmt.Errorf("sending this end's addresses: %w", err)
	}
	if err := wire.ReadJSON(link.Side, maxSideMessage, new(offer)); err != nil {
		return fmt.Errorf("waiting for the peer to listen: %w", err)
	}
	return nil
}

// nicsFor returns the endpoint's NICs, with Near set on those that should carry the link.
func (e *endpoint) nicsFor(link transport.Link) []nic {
	nics := slices.Clone(e.nics)
	for i, chosen := range link.Chosen(e.devices[:len(nics)]) {
		nics[i].Near = chosen
		nics[i].Addrs = slices.Clone(nics[i].Addrs)
		for j, a := range nics[i].Addrs {
			nics[i].Addrs[j].Outside = netif.Outside(a.At.Addr())
		}
	}
	return nics
}

func (e *endpoint) newConn(link transport.Link, mine, theirs offer) *conn {
	id, peerID := secure.Derive(link.Key, "socket dialler"), secure.Derive(link.Key, "socket listener")
	if !link.First {
		id, peerID = peerID, id
	}
	c := &conn{
		id: linkID(id[:]), claim: peerID[:len(linkID{})], key: secure.Derive(link.Key, "socket stream"),
		name: link.Peer, dials: link.First, sameHost: link.SameHost,
		local: mine, remote: theirs, paths: findPaths(mine, theirs, kernelRoutes{}),
		meters: make([]meter, len(e.nics)), records: &e.records,
	}
	c.damage = &damageLog{routes: map[route]*railDamage{}}
	c.tx.resend.large = !link.Oversubscribed
	if workers := min(mine.Workers, theirs.Workers); workers > 1 {
		c.sharing.width = workers
	}
	return e.add(c)
}

// add completes a connection, and lists it.
func (e *endpoint) add(c *conn) *conn {
	c.e = e
	c.wake, c.starved = make(chan struct{}, 1), make(chan error, 1)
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
		err = fmt.Errorf("no route between %s and %s; give both hosts addresses of one family that differ; behind NAT, %s",
			describe(mine.NICs), describe(c.remote.NICs), netif.NATRemedy)
	default:
		err = c.firstSession(ctx)
	}
	if errors.As(err, new(dialError)) && c.remote.behindNAT() {
		err = fmt.Errorf("the peer is behind NAT: %s: %w", netif.NATRemedy, err)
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
	withinHost := c.sameHost && len(c.paths) == 1 && c.paths[0].addrs[0].local()
	if useVmsplice && protectionFor(c.e.encrypt, withinHost) == unprotected {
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
	reported := make(chan error, 1)
	go func() { reported <- c.readReport(side) }() // until the caller closes side, at the latest
	select {
	case err := <-reported:
		if err != nil && len(c.starved) > 0 {
			return <-c.starved // the cause of the peer's failure
		}
		return err
	case err := <-c.starved:
		return err
	}
}

func (c *conn) readReport(side io.Reader) error {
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

// firstSession outlasts any outage that the job does. It gives up soon where others
// have all the peer's ports or a NAT hides them, and late on a peer that is slow or keeps being reset.
func (c *conn) firstSession(ctx context.Context) error {
	const (
		rejectedTries = 3
		slowPeerLimit = time.Minute
	)
	c.mu.Lock()
	c.downSince = time.Now()
	start := c.downSince
	c.mu.Unlock()
	var unanswered, rejected int
	return withRemedy(secure.Retry(ctx, redial, func() (done bool, _ error) {
		waited := time.Since(start) // before the try, so that one comes after the longest outage
		err := c.establish(ctx, timeouts{connect: time.Second << min(unanswered, 2), handshake: 20 * time.Second})
		if err == nil || secure.OutOfDescriptors(err) || errors.Is(err, secure.ErrLargePackets) {
			return true, err
		}
		limit := c.e.outage + slowPeerLimit
		if failed, ok := errors.AsType[dialError](err); ok && !failed.answered() && ctx.Err() == nil {
			limit = c.e.outage
			unanswered++
			if failed.rejected() || c.remote.behindNAT() {
				rejected++
			}
			c.mu.Lock()
			defer c.mu.Unlock()
			c.warnUnreachable(err)
		}
		return rejected == rejectedTries || waited > limit, err
	}))
}

func withRemedy(err error) error {
	if secure.OutOfDescriptors(err) {
		return fmt.Errorf("%w; raise the limit with `ulimit -n`", err)
	}
	return err
}
