package exec

import (
	"context"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/transport"
)

// SharedMemory is the name of the transport between the ranks of a host.
const SharedMemory = shmem.Transport

// PointToPoint runs the Sends to one peer, or the Recvs from it, one at a time.
type PointToPoint struct {
	driver
	link     *link.Link // nil until it is connected
	transfer transfer
	adaptive bool
	misses   uint // calls since spinning last paid

	calls, bytes counter
}

// NewPointToPoint returns one that has no connection yet.
func NewPointToPoint(env *Env) *PointToPoint {
	return &PointToPoint{driver: newDriver(env, nil), adaptive: env.Oversubscribed && tuning.AdaptiveSpin.On()}
}

// Totals returns the calls so far and their bytes. Any goroutine may call it.
func (p *PointToPoint) Totals() (calls, bytes uint64) { return p.calls.Load(), p.bytes.Load() }

// Run runs one Send or Recv.
func (p *PointToPoint) Run(ctx context.Context, call *Call) error {
	p.begin(ctx, call)
	err := p.admit()
	switch {
	case err != nil:
	case p.Trace != nil:
		err = p.traced(call, p.transmit)
	default:
		err = p.transmit(call)
	}
	if err != nil {
		p.Abandoned.Store(true)
		p.quiesce()
	}
	return err
}

func (p *PointToPoint) transmit(call *Call) error {
	peer, sending := call.Root(), call.Kind() == Send
	if p.link == nil {
		kind := link.Downward
		if sending == (p.Rank < peer) {
			kind = link.Upward
		}
		l := p.Links.Get(peer, kind)
		if err := p.connected(l); err != nil {
			return err
		}
		p.link = l
	}
	// The tag holds the count and the type, from which a mismatch is explained.
	tag := uint64(call.Count)<<8 | uint64(call.elem())
	t, bytes := &p.transfer, call.bytes()
	if sending {
		p.send(t, p.link, unsafe.Slice((*byte)(call.Src), bytes), tag)
	} else {
		p.recv(t, p.link, unsafe.Slice((*byte)(call.Dst), bytes))
	}
	if !t.Done && p.adaptive && p.link.Transport == SharedMemory && bytes <= transport.EagerLimit {
		p.spinAdaptively(t)
	}
	if err := p.finish(t); err != nil {
		return err
	}
	t.Buf = nil
	if !sending && (t.Tag != tag || t.N != bytes) {
		sent := Sign(Send, reduce.Type(t.Tag), 0, p.Rank, int(t.Tag>>8))
		return p.disagree(peer, call.String(), sent.String())
	}
	p.calls.add(1)
	p.bytes.add(bytes)
	return nil
}

// spinAdaptively spins although ranks outnumber cores, for as long as that keeps
// paying, and now and then when it does not. Two ranks that are running at the
// same time can then exchange many messages in one time slice.
func (p *PointToPoint) spinAdaptively(t *transfer) {
	const polls, retryEvery = 4000, 16 // long enough for another core to schedule the peer
	p.misses++
	if p.misses%retryEvery != 1 {
		return
	}
	for range polls {
		if _, err := p.link.Conn.Poll(); t.Done || err != nil {
			p.misses = 0
			return
		}
	}
}
