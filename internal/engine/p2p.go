package engine

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/transport"
)

// channel carries point-to-point messages in one direction with one peer. Each
// has its own queue and connection, so that none can hold up another.
type channel struct {
	queue
	driver
	lane     int
	link     *link // nil until it is connected
	transfer transfer
	misses   uint // gambles lost, or passed up, since the last that won

	calls, bytes atomic.Uint64
}

// channel finds or makes the channel of a Send or Recv.
func (c *Comm) channel(call *Call) *channel {
	at := 2*call.root() + int(call.kind()-Send)
	if table := c.channels.Load(); table != nil {
		if ch := (*table)[at].Load(); ch != nil {
			return ch
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Load() {
		return nil
	}
	if c.channels.Load() == nil {
		table := make([]atomic.Pointer[channel], 2*c.size)
		c.channels.Store(&table)
	}
	slot := &(*c.channels.Load())[at]
	if slot.Load() == nil {
		ch := &channel{driver: c.newDriver(), lane: downwardLane}
		if (call.kind() == Send) == (c.rank < call.root()) {
			ch.lane = upwardLane
		}
		ch.queue.comm, ch.run = c, ch.move
		slot.Store(ch)
	}
	return slot.Load()
}

// allChannels yields the channels that have been used, with their peers.
func (c *Comm) allChannels(yield func(peer int, ch *channel) bool) {
	if table := c.channels.Load(); table != nil {
		for i := range *table {
			if ch := (*table)[i].Load(); ch != nil && !yield(i/2, ch) {
				return
			}
		}
	}
}

// move runs one Send or Recv.
func (ch *channel) move(ctx context.Context, call *Call) error {
	ch.ctx, ch.call = ctx, call.Signature
	if err := ch.interrupted(); err != nil {
		return err
	}
	if ch.driver.comm.node.trace != nil {
		return ch.traced(call, ch.transmit)
	}
	return ch.transmit(call)
}

func (ch *channel) transmit(call *Call) error {
	c, peer := ch.driver.comm, call.root()
	if ch.link == nil {
		l := c.links.get(peer, ch.lane)
		if err := ch.connected(l); err != nil {
			return err
		}
		ch.link = l
	}
	// The tag holds the count and the type, from which a mismatch is explained.
	t, tag := &ch.transfer, uint64(call.Count)<<8|uint64(call.elem())
	buf := unsafe.Slice((*byte)(call.Dst), call.bytes())
	if call.kind() == Send {
		ch.send(t, ch.link, buf, tag)
	} else {
		ch.recv(t, ch.link, buf)
	}
	if !t.Done && c.crowded && ch.link.transport == sharedMemory && len(buf) <= transport.EagerLimit {
		ch.gamble(t)
	}
	if err := ch.finish(t); err != nil {
		ch.quiesce()
		return err
	}
	t.Buf = nil
	if call.kind() == Recv && (t.Tag != tag || t.N != len(buf)) {
		sent := Sign(Send, reduce.Type(t.Tag), 0, c.rank, int(t.Tag>>8))
		return c.disagree(peer, call.String(), sent.String())
	}
	ch.calls.Add(1)
	ch.bytes.Add(uint64(len(buf)))
	return nil
}

// gamble spins although ranks outnumber cores, for as long as that keeps paying,
// and now and then when it does not. Two ranks that are running at the same time
// can then trade many messages for the price of one turn at a core.
func (ch *channel) gamble(t *transfer) {
	const polls, retryEvery = 4000, 16 // long enough for another core to come round to the peer
	if ch.misses++; ch.misses%retryEvery != 1 {
		return
	}
	for range polls {
		if _, err := ch.link.conn.Poll(); t.Done || err != nil {
			ch.misses = 0
			return
		}
	}
}
