package shmem

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// Many fetchers at once can overflow the listener; those turned away try again.
	fetchTries = 200
	fetchPause = 5 * time.Millisecond

	// acceptTries is how many accepts in a row may fail for want of a descriptor. They
	// take about half a second, as other code may hold one only briefly.
	acceptTries = 20
)

// errBusy marks a failure that another try may get past.
var errBusy = errors.New("the segment's owner hung up")

// socketName is public, in /proc/net/unix, and tells nothing about the key.
func socketName(key [32]byte) string {
	digest := secure.Derive(key, "shmem name")
	return "@weft-" + hex.EncodeToString(digest[:16])
}

// Offer hands s to every process that calls Fetch with the same key, until the
// result is closed. Close that before s.
func Offer(key [32]byte, s *Segment) (io.Closer, error) {
	return OfferOrFail(key, s, func(error) {})
}

// OfferOrFail is Offer for an owner whom the fetchers wait for. It calls fail if the
// owner is out of descriptors, and so cannot answer them.
func OfferOrFail(key [32]byte, s *Segment, fail func(error)) (io.Closer, error) {
	return offer(key, s, func(net.Conn) {}, fail)
}

// OfferToPeer is Offer for one peer, which calls FetchFromPeer. It calls
// announce once the offer stands, and waits for the peer.
func OfferToPeer(ctx context.Context, key [32]byte, s *Segment, announce func() error) (*PeerSocket, error) {
	var socket *PeerSocket
	var socketErr error
	var first sync.Once
	served := make(chan struct{})
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	server, err := offer(key, s, func(conn net.Conn) {
		first.Do(func() {
			socket, socketErr = newPeerSocket(conn)
			close(served)
		})
	}, fail)
	if err != nil {
		return nil, err
	}
	if err = announce(); err == nil {
		select {
		case <-served:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	_ = server.Close() // It waits for the callback.
	if err == nil {
		return socket, socketErr
	}
	if socket != nil {
		_ = socket.Close()
	}
	return nil, err
}

func offer(key [32]byte, s *Segment, served func(net.Conn), fail func(error)) (io.Closer, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socketName(key)})
	if err != nil {
		return nil, fmt.Errorf("offer shared memory: %w", withRemedy(err))
	}
	rights := unix.UnixRights(s.fd)
	var failedAccepts atomic.Int32
	return secure.Serve(listener, secure.ServerConfig{
		Dropped: func(_ net.Addr, cause error) {
			if errors.Is(cause, unix.EMFILE) && failedAccepts.Add(1) == acceptTries {
				fail(fmt.Errorf("offer shared memory: %w", withRemedy(cause)))
			}
		},
		Lookup: func([]byte) (secure.Key, bool) { return key, true },
		Admit: func(conn net.Conn, _ []byte) {
			defer func() { _ = conn.Close() }()
			failedAccepts.Store(0)
			if local, ok := conn.(*net.UnixConn); ok {
				if _, _, err := local.WriteMsgUnix([]byte{0}, rights, nil); err == nil {
					served(conn)
				}
			}
		},
	}), nil
}

// Fetch maps the first size bytes of the segment offered under key. It fails at
// once if there is no such offer in this network namespace.
func Fetch(ctx context.Context, key [32]byte, size int) (*Segment, error) {
	s, conn, err := fetch(ctx, key, size)
	if err == nil {
		_ = conn.Close()
	}
	return s, err
}

// FetchFromPeer is Fetch from OfferToPeer.
func FetchFromPeer(ctx context.Context, key [32]byte, size int) (*Segment, *PeerSocket, error) {
	s, conn, err := fetch(ctx, key, size)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = conn.Close() }()
	socket, err := newPeerSocket(conn)
	if err != nil {
		return nil, nil, errors.Join(err, s.Close())
	}
	return s, socket, nil
}

func fetch(ctx context.Context, key [32]byte, size int) (s *Segment, conn net.Conn, _ error) {
	tries := 0
	err := secure.Retry(ctx, secure.Backoff{Min: fetchPause, Max: fetchPause}, func() (done bool, err error) {
		tries++
		s, conn, err = fetchOnce(ctx, key, size)
		return tries == fetchTries || !errors.Is(err, errBusy), err
	})
	if err != nil {
		return nil, nil, fmt.Errorf("fetch %d bytes of shared memory: %w", size, withRemedy(err))
	}
	return s, conn, nil
}

func fetchOnce(ctx context.Context, key [32]byte, size int) (*Segment, net.Conn, error) {
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: socketName(key)})
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return nil, nil, errors.New("its owner is gone, on another host or in another network namespace")
	case errors.Is(err, unix.EAGAIN):
		return nil, nil, errBusy
	case err != nil:
		return nil, nil, err
	}
	var s *Segment
	fd, err := receiveFile(ctx, conn, key)
	if err == nil {
		s, err = adopt(fd, size)
	}
	if err != nil {
		_ = conn.Close()
		return nil, nil, err
	}
	return s, conn, nil
}

func receiveFile(ctx context.Context, conn *net.UnixConn, key [32]byte) (int, error) {
	if err := secure.Prove(ctx, conn, key, nil); err != nil {
		if secure.Rejected(err) {
			return -1, err
		}
		return -1, fmt.Errorf("%w: %w", errBusy, err)
	}
	// With room for exactly one descriptor, the kernel closes any others.
	control := make([]byte, unix.CmsgLen(4))
	// Not secure.WithContext, which may report an error though a descriptor came.
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return -1, fmt.Errorf("%w: %w", errBusy, err)
	}
	if messages, err := unix.ParseSocketControlMessage(control[:n]); err == nil && len(messages) == 1 {
		if fds, err := unix.ParseUnixRights(&messages[0]); err == nil && len(fds) == 1 {
			return fds[0], nil
		}
	}
	return -1, fmt.Errorf("no descriptor arrived: %w", unix.EMFILE)
}
