//go:build linux

package ncclexport

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/errs"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

const (
	// attemptLimit bounds one try at a link, after its address has answered.
	attemptLimit = 10 * time.Second

	// A claim is a door's id, the index of a lane, a 1 to ask for a tunnel, and a nonce.
	idSize      = 8
	claimIndex  = idSize
	claimTunnel = idSize + 1
	claimSize   = idSize + 2 + 16
)

// A link is a connection from the registry, with the side stream that made it.
type link struct {
	conn      transport.Conn
	side      io.Closer
	key       secure.Key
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

// A door is what the holder of a secret may connect to.
type door struct {
	key    secure.Key
	device int
	ctx    context.Context                                     // ends when nobody waits behind the door
	enter  func(ctx context.Context, index int, l *link) error // takes over l, and answers its signal
	refuse func(error)                                         // hears of what no retry will mend
}

type doorID [idSize]byte

func idOf(secret secure.Key) doorID {
	id := secure.Derive(secret, "nccl door")
	return doorID(id[:])
}

// keyOf mixes in the job's token, since NCCL carries the secret in the clear.
func (n *network) keyOf(secret secure.Key) secure.Key {
	return secure.Derive(secure.FromToken(n.Token), string(secret[:]))
}

func (n *network) openDoor(secret secure.Key, d door) {
	n.mu.Lock()
	defer n.mu.Unlock()
	d.key = n.keyOf(secret)
	n.doors[idOf(secret)] = d
}

func (n *network) closeDoor(secret secure.Key) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.doors, idOf(secret))
}

func (n *network) findDoor(claim []byte) (door, bool) {
	if len(claim) != claimSize {
		return door{}, false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	d, ok := n.doors[doorID(claim)]
	return d, ok
}

// admit is the listener's half of one attempt. After a failure the other end
// tries again.
func (n *network) admit(side net.Conn, claim []byte) {
	d, ok := n.findDoor(claim)
	if !ok || !n.begin() {
		_ = side.Close()
		return
	}
	defer n.tasks.Done()
	ctx, cancel := context.WithTimeout(d.ctx, attemptLimit)
	defer cancel()
	l, err := n.establish(ctx, d.device, false, side, d.key, claim)
	if err == nil {
		err = d.enter(ctx, int(claim[claimIndex]), l)
	}
	if errs.IsSetting(err) && d.refuse != nil {
		d.refuse(err)
	} else if err != nil {
		n.Log.Info("a connection failed while it was set up", "remote", side.RemoteAddr(), "cause", err)
	}
}

// dial tries the handle's addresses in turn until a link stands.
func (n *network) dial(ctx context.Context, device int, h handle, index int) (*link, error) {
	ctx, cancel := context.WithTimeout(ctx, n.Timeout)
	defer cancel()
	causes := make([]error, len(h.addresses))
	for round := 1; ; round++ {
		hopeless := true
		for i, address := range h.addresses {
			// Short at first, so that a dead rail costs little.
			l, err := n.attempt(ctx, device, n.withZone(device, address), h.secret, index, time.Duration(round)*time.Second)
			if err == nil || errs.IsSetting(err) {
				return l, err
			}
			if causes[i] == nil || ctx.Err() == nil {
				causes[i] = fmt.Errorf("%s: %w", address, err)
			}
			hopeless = hopeless && (errors.Is(err, secure.ErrUnknown) || errors.Is(err, secure.ErrWrongKey) || errors.Is(err, secure.ErrNotWeft))
		}
		if hopeless {
			return nil, fmt.Errorf("the peer turned the connection away (is WEFT_TOKEN the same on both?): %w", errors.Join(causes...))
		}
		select {
		case <-time.After(min(time.Duration(round*round)*time.Millisecond, time.Second/4)):
		case <-ctx.Done():
			return nil, fmt.Errorf("no connection in %v (is the peer alive, and WEFT_SOCKET_IFNAME right?): %w", n.Timeout, errors.Join(causes...))
		}
	}
}

func (n *network) attempt(ctx context.Context, device int, address netip.AddrPort, secret secure.Key, index int, patience time.Duration) (*link, error) {
	side, err := (&net.Dialer{Timeout: patience}).DialContext(ctx, "tcp", address.String())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	id, key, claim := idOf(secret), n.keyOf(secret), make([]byte, claimSize)
	_, _ = rand.Read(claim) // never fails
	copy(claim, id[:])
	claim[claimIndex], claim[claimTunnel] = byte(index), 0
	if n.best != n.TCP.Name() {
		claim[claimTunnel] = 1
	}
	if err := secure.Prove(ctx, side, key, claim); err != nil {
		return nil, errors.Join(err, side.Close())
	}
	l, err := n.establish(ctx, device, true, side, key, claim)
	if err != nil {
		return nil, err
	}
	return l, l.signal(ctx, l.conn.Recv)
}

// establish takes over raw.
//
// A reset of the side stream can leave just one end with a connection. So the
// ends commit over the connection itself, which outlives resets: the dialler
// signals here, and the listener answers once it is ready for traffic.
func (n *network) establish(ctx context.Context, device int, dialled bool, raw net.Conn, key secure.Key, claim []byte) (*link, error) {
	local, remote := raw.LocalAddr().(*net.TCPAddr).IP, raw.RemoteAddr().(*net.TCPAddr).IP
	plan := transport.Link{
		First: dialled, Key: secure.Derive(key, string(claim)),
		Peer: "the NCCL rank at " + remote.String(), SameHost: remote.IsLoopback() || remote.Equal(local),
	}
	var side io.ReadWriteCloser = raw
	if claim[claimTunnel] == 1 {
		under, err := n.connect(ctx, tunnels, side, plan)
		if err != nil {
			return nil, err
		}
		side, plan.Key = &tunnel{link: under}, secure.Derive(plan.Key, "tunnelled")
	}
	l, err := n.connect(ctx, device, side, plan)
	if err != nil {
		return nil, err
	}
	if dialled {
		return l, l.signal(ctx, l.conn.Send)
	}
	return l, l.signal(ctx, l.conn.Recv)
}

// connect takes over side.
func (n *network) connect(ctx context.Context, device int, side io.ReadWriteCloser, plan transport.Link) (*link, error) {
	registry, err := n.registries[device]()
	if err != nil {
		return nil, errors.Join(err, side.Close())
	}
	plan.Side = side
	conn, choice, err := registry.Connect(ctx, plan)
	if err != nil {
		return nil, errors.Join(err, side.Close())
	}
	return &link{
		conn: conn, side: side, key: plan.Key, peer: plan.Peer,
		transport: choice.Transport, endpoint: registry.Endpoint(choice.Transport),
	}, nil
}

// signal sends or receives an empty message, and closes the link if it cannot.
func (l *link) signal(ctx context.Context, post func(*transport.Request)) error {
	r := new(transport.Request)
	post(r)
	for !r.Done {
		moved, err := l.conn.Poll()
		if err = cmp.Or(err, ctx.Err()); err != nil && !r.Done {
			l.close(abandon())
			return err
		}
		if !moved && !r.Done {
			time.Sleep(nap)
		}
	}
	return nil
}
