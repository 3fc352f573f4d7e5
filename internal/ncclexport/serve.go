//go:build linux

package ncclexport

import (
	"fmt"
	"runtime/debug"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// pollFor is how long a comm looks for more work before it parks.
const pollFor = 30 * time.Microsecond

// run serves NCCL's queue until the comm stops.
func (c *comm) run() {
	defer close(c.stopped)
	debug.SetPanicOnFault(true) // the buffers are NCCL's
	for err := c.serve(); err != nil; err = c.serve() {
		// Closed first, so that NCCL gets no buffer back that may yet be touched.
		c.failed = true
		c.link.close(wait.Ended)
		c.network.Log.Warn("lost the connection: "+err.Error(), "peer", c.link.peer)
	}
}

// serve returns nil when told to stop.
func (c *comm) serve() (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	backoff := wait.Backoff{YieldFor: pollFor}
	for !c.stopping.Load() {
		moved, err := c.step()
		if err != nil {
			return err
		}
		if backoff.After(moved) == wait.Parking {
			if err := c.park(); err != nil {
				return err
			}
			backoff.Reset()
		}
	}
	return nil
}

// step posts new requests, polls, and hands back those that are through. A
// comm that has failed hands them all back at once.
func (c *comm) step() (moved bool, err error) {
	for c.taken != c.queue.Posted.Load() {
		r, m := &c.queue.Requests[c.queue.Order[c.taken%MaxRequests]], &c.open[c.taken%MaxRequests]
		*m = message{transport.Request{Buf: unsafe.Slice((*byte)(r.Data), r.Size), GPU: r.GPU}, r}
		moved = true
		c.taken++
		switch {
		case c.failed:
		case c.sending:
			c.link.conn.Send(&m.Request)
		default:
			c.link.conn.Recv(&m.Request)
		}
	}
	moved = c.retire() || moved
	if c.retired == c.taken {
		return moved, nil
	}
	polled, err := c.link.conn.Poll()
	return c.retire() || polled || moved, err
}

func (c *comm) retire() (moved bool) {
	for ; c.retired != c.taken && (c.failed || c.open[c.retired%MaxRequests].Done); c.retired++ {
		m := &c.open[c.retired%MaxRequests]
		if !c.sending {
			m.of.Size = uint64(m.N)
		}
		m.of.Result.Store(int32(c.resultOf(m)))
		moved = true
	}
	return moved
}

func (c *comm) resultOf(m *message) Result {
	switch {
	case !m.Done:
		return RemoteError
	case !c.sending && m.N > len(m.Buf):
		c.network.Log.Warn("a message is longer than its receive; do the ranks agree on the count and the type?",
			"peer", c.link.peer, "message_bytes", m.N, "receive_bytes", len(m.Buf))
		return InvalidUsage
	}
	return OK
}

func (c *comm) park() error {
	c.queue.Asleep.Store(1)
	defer c.queue.Asleep.Store(0)
	limit := time.Hour
	c.watches = append(c.watches[:0], transport.Watch{FD: int(c.wakeup)})
	if c.retired != c.taken {
		var armed bool
		c.watches, armed = c.link.conn.Arm(c.watches)
		if !armed {
			limit = wait.ShortestNap
		}
	}
	if moved, err := c.step(); moved || err != nil || c.stopping.Load() {
		return err
	}
	c.parker.Sleep(c.watches, limit)
	c.wakeup.Clear()
	return nil
}
