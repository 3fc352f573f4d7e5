package socket

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

// linkID tells a listener which end of which connection a stream is for.
type linkID [16]byte

// Connect swaps offers. The First end then dials, and tells the other how it went.
func (e *endpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	mine := offer{NICs: e.nics, Streams: e.opts.Streams, Coalesces: canCoalesce}
	if !e.loopback && !link.SameHost && e.nics[0].Addrs[0].At.Addr().IsLoopback() {
		mine.NICs = nil
	}
	if link.First {
		if err := writeSide(link.Side, mine); err != nil {
			return nil, err
		}
	}
	var theirs offer
	if err := readSide(link.Side, &theirs); err != nil {
		return nil, err
	}
	if err := theirs.check(); err != nil {
		return nil, err
	}
	c := e.newConn(link, mine, theirs)
	var err error
	if link.First {
		err = c.lead(ctx, link, mine)
	} else {
		err = follow(link, mine)
	}
	if err != nil {
		c.release()
		return nil, err
	}
	return c, nil
}

func (e *endpoint) newConn(link transport.Link, mine, theirs offer) *conn {
	id, peerID := secure.Derive(link.Key, "socket dialler"), secure.Derive(link.Key, "socket listener")
	if !link.First {
		id, peerID = peerID, id
	}
	c := &conn{
		e: e, id: linkID(id[:]), peerID: linkID(peerID[:]), key: secure.Derive(link.Key, "socket stream"),
		name: link.Peer, dials: link.First,
		remote: theirs, paths: findPaths(mine.NICs, theirs.NICs, kernelRoutes{}),
		meters: make([]meter, len(e.nics)), wake: make(chan struct{}, 1),
	}
	c.tx.resend.budget = &e.memory
	c.life, c.stop = context.WithCancel(e.life)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.conns[c.id] = c
	return c
}

func (c *conn) lead(ctx context.Context, link transport.Link, mine offer) error {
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
	var verdict string
	if err != nil {
		verdict = err.Error()
		verdict = verdict[:min(len(verdict), maxSideMessage/8)]
	}
	if told := writeSide(link.Side, verdict); err == nil {
		return told
	}
	return err
}

func follow(link transport.Link, mine offer) error {
	if err := writeSide(link.Side, mine); err != nil {
		return err
	}
	var verdict string
	if err := readSide(link.Side, &verdict); err != nil {
		return err
	}
	if verdict != "" {
		return fmt.Errorf("%s reports: %s", link.Peer, verdict)
	}
	return nil
}

// firstSession gives up soon on a peer that no path reaches, and much later on
// one that answers but is slow or keeps being reset.
func (c *conn) firstSession(ctx context.Context) error {
	const (
		unreachableTries = 3
		slowPeerLimit    = time.Minute
	)
	start, unreachable := time.Now(), 0
	for attempt := 0; ; attempt++ {
		err := c.establish(ctx, timeouts{dial: time.Second << unreachable, handshake: 20 * time.Second})
		if err == nil {
			return nil
		}
		if failed, ok := errors.AsType[*dialError](err); ok && !failed.answered() {
			unreachable++
		}
		if unreachable == unreachableTries || time.Since(start) > slowPeerLimit || outOfDescriptors(err) {
			return withRemedy(err)
		}
		if !sleep(ctx, backoff(attempt), nil) {
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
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
