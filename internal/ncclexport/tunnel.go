//go:build linux

package ncclexport

import (
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// A tunnel is a byte stream over a link, and so outlives resets and lost rails.
// Transports that repair themselves through their side stream need that.
// One goroutine may read while another writes.
type tunnel struct {
	mu     sync.Mutex
	link   *link
	closed bool

	inbox  [transport.EagerLimit]byte
	unread []byte
}

func (t *tunnel) Read(p []byte) (int, error) {
	for len(t.unread) == 0 {
		r := &transport.Request{Buf: t.inbox[:]}
		if err := t.complete(t.link.conn.Recv, r); err != nil {
			return 0, err
		}
		if r.N > len(t.inbox) {
			return 0, fmt.Errorf("a message of %d bytes on the side stream", r.N)
		}
		t.unread = t.inbox[:r.N]
	}
	n := copy(p, t.unread)
	t.unread = t.unread[n:]
	return n, nil
}

func (t *tunnel) Write(p []byte) (n int, err error) {
	for chunk := range slices.Chunk(p, transport.EagerLimit) {
		if err := t.complete(t.link.conn.Send, &transport.Request{Buf: chunk}); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

func (t *tunnel) complete(post func(*transport.Request), r *transport.Request) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.closed {
		post(r)
	}
	for backoff := (wait.Backoff{}); !r.Done; {
		if t.closed {
			return net.ErrClosed
		}
		moved, err := t.link.conn.Poll()
		if err != nil && !r.Done {
			return err
		}
		if !moved && !r.Done {
			t.mu.Unlock()
			backoff.Idle()
			t.mu.Lock()
		}
	}
	return nil
}

func (t *tunnel) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	t.link.close(wait.Ended)
	return nil
}
