//go:build linux

package ncclexport

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// closeWait is how long NCCL is kept waiting while the last messages are
// confirmed. After it they drain in the background, until the network closes
// and waits for them.
const closeWait = time.Second

// A comm is one of NCCL's one-way connections, and the goroutine that drives it.
type comm struct {
	network *network
	link    *link
	sending bool
	queue   *Queue
	mapping []byte

	wakeup   wait.Event // an eventfd, so that C can signal it too
	parker   *wait.Parker
	stopping atomic.Bool
	stopped  chan struct{}
	stopOnce sync.Once

	// The goroutine's own.
	open           [MaxRequests]message
	retired, taken uint64
	watches        []transport.Watch
	failed         bool
}

// A message is one of NCCL's requests, as the connection has it.
type message struct {
	transport.Request
	of *Request
}

// newComm takes over l, even if it fails.
func (n *network) newComm(l *link, sending bool) (*comm, error) {
	c := &comm{network: n, link: l, sending: sending, stopped: make(chan struct{})}
	if err := c.makeQueue(); err != nil {
		l.close(wait.Ended)
		return nil, err
	}
	go c.run()
	return c, nil
}

func (c *comm) makeQueue() (err error) {
	c.mapping, err = unix.Mmap(-1, 0, int(unsafe.Sizeof(Queue{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("mmap: %w", err)
	}
	if c.wakeup, err = wait.NewEvent(); err != nil {
		return errors.Join(err, unix.Munmap(c.mapping))
	}
	if c.parker, err = wait.New(); err != nil {
		return errors.Join(err, c.wakeup.Close(), unix.Munmap(c.mapping))
	}
	c.queue = (*Queue)(unsafe.Pointer(&c.mapping[0]))
	c.queue.Wakeup = int32(c.wakeup)
	if c.sending {
		c.queue.Sending = 1
	}
	return nil
}

// busyIn reports whether an unfinished request starts at an address in the range.
func (c *comm) busyIn(from, to uintptr) bool {
	for i := range c.queue.Requests {
		r := &c.queue.Requests[i]
		if at := uintptr(r.Data); Result(r.Result.Load()) == InProgress && from <= at && at < to {
			return true
		}
	}
	return false
}

// stop ends the comm for good. No buffer of NCCL's is touched after it returns.
func (c *comm) stop() {
	c.stopOnce.Do(func() {
		c.stopping.Store(true)
		c.wakeup.Signal()
		<-c.stopped
		_ = errors.Join(c.parker.Close(), c.wakeup.Close()) // neither holds data
		if c.busyIn(0, ^uintptr(0)) {
			c.link.close(wait.Ended)
		}
		c.queue.Stopped.Store(1)
		closed := make(chan struct{})
		c.network.tasks.Go(func() {
			defer close(closed)
			ctx, cancel := context.WithTimeout(context.Background(), c.network.Timeout)
			defer cancel()
			c.link.close(ctx)
		})
		select {
		case <-closed:
		case <-time.After(closeWait):
		}
	})
}

func (c *comm) close() {
	c.stop()
	c.free()
}

func (c *comm) free() { _ = unix.Munmap(c.mapping) } // it cannot fail on a whole mapping
