//go:build linux

package ncclexport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

const (
	// attemptLimit bounds one try at a link, after its address has answered.
	attemptLimit = 10 * time.Second

	// A claim is a service's id, a 1 to ask for a tunnel, and a nonce.
	idSize      = 8
	claimTunnel = idSize
	claimSize   = idSize + 1 + 16
)

// A link is a connection from the registry, with the side stream that made it.
type link struct {
	conn      transport.Conn
	side      io.Closer
	peer      string
	transport string
	endpoint  transport.Endpoint
	once      sync.Once
}

func (l *link) close(ctx context.Context) {
	l.once.Do(func() {
		_ = l.conn.Close(ctx) // a peer that misses a message reports it
		_ = l.side.Close()
	})
}

// A service is what the holder of a secret may connect to: one of NCCL's listeners.
// All share the process's TCP listeners.
type service struct {
	key    secure.Key
	device int
	ctx    context.Context                          // ends when it is no longer wanted
	enter  func(ctx context.Context, l *link) error // takes over l, and confirms it
	refuse func(error)                              // hears of what no retry will mend
}

type serviceID [idSize]byte

func idOf(secret secure.Key) serviceID {
	id := secure.Derive(secret, "nccl service")
	return serviceID(id[:])
}

// keyOf mixes in the job's token, since NCCL carries the secret in the clear.
func (n *network) keyOf(secret secure.Key) secure.Key {
	return secure.Derive(secure.FromToken(n.Token), string(secret[:]))
}

func (n *network) addService(secret secure.Key, s service) {
	n.mu.Lock()
	defer n.mu.Unlock()
	s.key = n.keyOf(secret)
	n.services[idOf(secret)] = s
}

func (n *network) removeService(secret secure.Key) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.services, idOf(secret))
}

func (n *network) findService(claim []byte) (service, bool) {
	if len(claim) != claimSize {
		return service{}, false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	s, ok := n.services[serviceID(claim)]
	return s, ok
}

// admit is the listener's half of one attempt. After a failure the other end
// tries again.
func (n *network) admit(side net.Conn, claim []byte) {
	s, ok := n.findService(claim)
	if !ok || !n.begin() {
		_ = side.Close()
		return
	}
	defer n.tasks.Done()
	ctx, cancel := context.WithTimeout(s.ctx, attemptLimit)
	defer cancel()
	l, err := n.establish(ctx, s.device, false, side, s.key, claim)
	if err == nil {
		err = s.enter(ctx, l)
	}
	if misconfigured(err) {
		s.refuse(err)
	} else if err != nil {
		n.Log.Info("a connection failed while it was set up", "remote", side.RemoteAddr(), "cause", err)
	}
}

// dial tries until a link stands, or no further try can help.
func (n *network) dial(ctx context.Context, device int, h handle) (l *link, err error) {
	ctx, cancel := context.WithTimeout(ctx, n.Timeout)
	defer cancel()
	err = secure.Retry(ctx, secure.Backoff{Min: time.Millisecond, Max: time.Second / 4}, func() (done bool, err error) {
		l, err = n.attempt(ctx, device, h)
		if tried, ok := errors.AsType[secure.DialError](err); ok && !slices.ContainsFunc(tried, mayAdmit) {
			return true, fmt.Errorf("the peer turned the connection away (is WEFT_TOKEN the same on both?): %w", err)
		}
		return err == nil || misconfigured(err), err
	})
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no connection in %v (is the peer alive, and WEFT_SOCKET_IFNAME right?): %w", n.Timeout, err)
	}
	return l, err
}

func mayAdmit(a secure.Attempt) bool { return !secure.Rejected(a.Err) }

func (n *network) attempt(ctx context.Context, device int, h handle) (*link, error) {
	id := idOf(h.secret)
	nonce := secure.NewKey()
	claim := slices.Concat(id[:], []byte{0}, nonce[:])[:claimSize]
	if n.tunnelled {
		claim[claimTunnel] = 1
	}
	key := n.keyOf(h.secret)
	side, _, err := secure.Dial(ctx, secure.Target{Addrs: n.withZones(device, h.addresses), Key: key, Claim: claim})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	l, err := n.establish(ctx, device, true, side, key, claim)
	if err != nil {
		return nil, err
	}
	return l, l.confirm(ctx, l.conn.Recv)
}

// establish takes over raw.
//
// A reset of the side stream can leave just one end with a connection. So the
// ends commit over the connection itself, which outlives resets: the dialler
// confirms here, and the listener answers once it is ready for traffic.
func (n *network) establish(ctx context.Context, device int, dialled bool, raw net.Conn, key secure.Key, claim []byte) (*link, error) {
	local, remote := raw.LocalAddr().(*net.TCPAddr).IP, raw.RemoteAddr().(*net.TCPAddr).IP
	spec := transport.Link{
		First: dialled, Key: secure.Derive(key, string(claim)),
		Peer: "the NCCL rank at " + remote.String(), SameHost: remote.IsLoopback() || remote.Equal(local),
	}
	var side io.ReadWriteCloser = raw
	if claim[claimTunnel] == 1 {
		under, err := n.connect(ctx, tunnels, side, spec)
		if err != nil {
			return nil, err
		}
		side = &tunnel{link: under}
		spec.Key = secure.Derive(spec.Key, "tunnelled")
	}
	l, err := n.connect(ctx, device, side, spec)
	if err != nil {
		return nil, err
	}
	if dialled {
		return l, l.confirm(ctx, l.conn.Send)
	}
	return l, l.confirm(ctx, l.conn.Recv)
}

// connect takes over side.
func (n *network) connect(ctx context.Context, device int, side io.ReadWriteCloser, spec transport.Link) (*link, error) {
	registry, err := n.registries[device]()
	if err != nil {
		return nil, errors.Join(err, side.Close())
	}
	spec.Side = side
	conn, choice, err := registry.Connect(ctx, spec)
	if err != nil {
		return nil, errors.Join(err, side.Close())
	}
	return &link{
		conn: conn, side: side, peer: spec.Peer,
		transport: choice.Transport, endpoint: registry.Endpoint(choice.Transport),
	}, nil
}

// confirm sends or receives an empty message, and closes the link if it cannot.
func (l *link) confirm(ctx context.Context, post func(*transport.Request)) error {
	r := new(transport.Request)
	post(r)
	err := wait.Finish(ctx, l.conn, r)
	if err != nil {
		l.close(wait.Ended)
	}
	return err
}

// misconfigured reports whether a setting at either end is at fault, which no retry mends.
func misconfigured(err error) bool { return errs.IsSetting(err) || errors.Is(err, errs.ErrPeerSetting) }
