package engine

import (
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/engine/exec"
)

// peerQueue orders the Sends to one peer, or the Recvs from it. Each has a
// connection of its own, so that none can hold up another.
type peerQueue struct {
	queue
	*exec.PointToPoint
}

// peerQueues holds them, each made on first use.
type peerQueues struct {
	env   *exec.Env
	table atomic.Pointer[[]atomic.Pointer[peerQueue]] // a Send's and a Recv's for each peer
	mu    sync.Mutex                                  // orders close with new queues
}

// get returns the queue for a call, or nil if that would be new after close.
func (p *peerQueues) get(call *exec.Call) *peerQueue {
	at := 2*call.Root() + int(call.Kind()-exec.Send)
	if table := p.table.Load(); table != nil {
		if q := (*table)[at].Load(); q != nil {
			return q
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.env.Closed.Load() {
		return nil
	}
	if p.table.Load() == nil {
		p.table.Store(new(make([]atomic.Pointer[peerQueue], 2*p.env.Size)))
	}
	entry := &(*p.table.Load())[at]
	if entry.Load() == nil {
		runner := exec.NewPointToPoint(p.env)
		entry.Store(&peerQueue{queue{run: runner.Run, abandon: p.env.Abandon}, runner})
	}
	return entry.Load()
}

// all yields the queues that have been used, with their peers.
func (p *peerQueues) all(yield func(peer int, q *peerQueue) bool) {
	if table := p.table.Load(); table != nil {
		for i := range *table {
			if q := (*table)[i].Load(); q != nil && !yield(i/2, q) {
				return
			}
		}
	}
}

// counts returns the messages sent to a peer and received from it.
func (p *peerQueues) counts(peer int) (sent, received uint64) {
	var calls [2]uint64
	if table := p.table.Load(); table != nil {
		for i := range calls {
			if q := (*table)[2*peer+i].Load(); q != nil {
				calls[i], _ = q.Totals()
			}
		}
	}
	return calls[0], calls[1]
}

// close follows the setting of env.Closed.
func (p *peerQueues) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, q := range p.all {
		q.queue.close()
		q.Close()
	}
}
