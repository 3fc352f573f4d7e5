//go:build linux

package ncclexport

import (
	"context"
	"sync"

	"github.com/weftccl/weft/internal/host/secure"
)

// A listener holds the connections that are made and wait for NCCL to accept them.
type listener struct {
	network *network
	handle  handle
	device  int
	cancel  context.CancelFunc

	mu    sync.Mutex
	ready []*comm
	err   error
}

func (n *network) listen(device int) (*listener, error) {
	addresses, err := n.addresses(device)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(n.ctx)
	l := &listener{network: n, device: device, cancel: cancel, handle: handle{secure.NewKey(), addresses}}
	n.addService(l.handle.secret, service{device: device, ctx: ctx, enter: l.enter, refuse: l.refuse})
	return l, nil
}

func (l *listener) enter(ctx context.Context, made *link) error {
	c, err := l.network.newComm(made, false)
	if err != nil {
		return err
	}
	err = made.confirm(ctx, made.conn.Send)
	if err == nil {
		err = l.offer(ctx, c)
	}
	if err != nil {
		c.close()
	}
	return err
}

func (l *listener) offer(ctx context.Context, c *comm) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	l.ready = append(l.ready, c)
	return nil
}

func (l *listener) refuse(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = err
}

// accept returns nil until a connection is ready.
func (l *listener) accept() (*comm, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.ready) == 0 {
		return nil, l.err
	}
	c := l.ready[0]
	l.ready = l.ready[1:]
	return c, nil
}

func (l *listener) close() {
	l.network.removeService(l.handle.secret)
	l.cancel()
	for c, _ := l.accept(); c != nil; c, _ = l.accept() {
		c.close()
	}
}
