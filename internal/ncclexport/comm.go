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

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// closeWait is how long NCCL is kept waiting while the last messages are
// confirmed. After it they drain in the background, until the network closes
// and waits for them.
const closeWait = time.Second

// A comm is one of NCCL's one-way connections.
type comm struct {
	network *network
	device  int
	peer    handle // on the sending end
	queue   *Queue
	mapping []byte

	lead     *worker
	bulk     [MaxStreams]atomic.Pointer[worker]
	width    atomic.Int32 // on the sending end: the bulk workers that both ends have
	messages [MaxRequests]message
	reported atomic.Bool

	// The lead worker's own.
	taken     uint64
	nextBulk  int
	bulkAsked bool

	ctx        context.Context // ends when the comm stops
	cancel     context.CancelFunc
	bulkDialer sync.WaitGroup
	mu         sync.Mutex
	workers    []*worker // all that were started
}

// A message is the progress of one request.
type message struct {
	request *Request
	buf     []byte
	size    int
	pending atomic.Int32 // pieces
	result  atomic.Int32
}

// newComm takes over l, even if it fails.
func (n *network) newComm(l *link, device int, peer *handle) (*comm, error) {
	mapping, err := unix.Mmap(-1, 0, int(unsafe.Sizeof(Queue{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		l.close(wait.Ended)
		return nil, fmt.Errorf("mmap: %w", err)
	}
	c := &comm{network: n, device: device, mapping: mapping, queue: (*Queue)(unsafe.Pointer(&mapping[0]))}
	if peer != nil {
		c.peer = *peer
		c.queue.Sending = 1
	}
	if c.lead, err = c.newWorker(l, &c.queue.Asleep); err != nil {
		return nil, errors.Join(err, unix.Munmap(mapping))
	}
	c.ctx, c.cancel = context.WithCancel(n.ctx)
	c.queue.Wakeup = int32(c.lead.wakeup)
	c.lead.next = c.take
	c.workers = []*worker{c.lead}
	if peer == nil {
		c.lead.finished = c.arrived
	}
	go c.lead.run()
	return c, nil
}

// addBulk takes over l. The receiving end answers the sender's confirmation here,
// and may replace a worker whose set-up the sender gave up.
func (c *comm) addBulk(ctx context.Context, index int, l *link) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil || index >= MaxStreams {
		l.close(wait.Ended)
		return errors.New("no further stream is wanted")
	}
	added, err := c.newWorker(l, new(atomic.Uint32))
	if err != nil {
		return err
	}
	added.inbox = make(chan piece, MaxRequests)
	added.next = added.fromInbox
	c.workers = append(c.workers, added)
	c.bulk[index].Store(added)
	defer func() { go added.run() }() // until then the connection is ours to drive
	if added.sending {
		return nil
	}
	return l.confirm(ctx, l.conn.Send)
}

// bulkSecret admits a comm's bulk workers, after its listener is gone.
func bulkSecret(lead *link) secure.Key { return secure.Derive(lead.key, "bulk workers") }

// dialBulk adds the bulk workers. It waits for the first long message, since most
// connections of a large job never carry one.
func (c *comm) dialBulk() {
	peer := handle{bulkSecret(c.lead.link), c.peer.addresses}
	for index := range c.network.Streams {
		l, err := c.network.dial(c.ctx, c.device, peer, index)
		if err == nil {
			err = c.addBulk(c.ctx, index, l)
		}
		if err != nil {
			if c.ctx.Err() == nil {
				c.network.Log.Warn("carrying on with fewer streams", "peer", c.lead.link.peer, "streams", max(index, 1), "cause", err)
			}
			return
		}
		c.width.Add(1)
	}
}

// take turns NCCL's next request into the lead worker's piece of it.
func (c *comm) take() (piece, bool) {
	if c.taken == c.queue.Posted.Load() {
		return piece{}, false
	}
	index := c.queue.Order[c.taken%MaxRequests]
	c.taken++
	r, m := &c.queue.Requests[index], &c.messages[index]
	m.request = r
	m.buf = unsafe.Slice((*byte)(r.Data), r.Size)
	m.size = len(m.buf)
	m.pending.Store(1)
	m.result.Store(int32(OK))
	if c.lead.sending && m.size >= 2*minPiece {
		if width := int(c.width.Load()); width > 0 {
			s := stripe{size: m.size, pieces: min(width, m.size/minPiece), first: c.nextBulk % width, width: width}
			c.nextBulk = s.first + s.pieces
			c.spread(m, s)
			return piece{transport.Request{Tag: s.tag()}, m}, true
		}
		// Only TCP spends a core on each connection.
		if !c.bulkAsked && c.network.Streams > 1 && c.lead.link.transport == c.network.TCP.Name() {
			c.bulkAsked = true
			c.bulkDialer.Go(c.dialBulk)
		}
	}
	return piece{transport.Request{Buf: m.buf, GPU: r.GPU}, m}, true
}

// spread hands out the pieces of m. If it does not fit, they are dropped.
func (c *comm) spread(m *message, s stripe) {
	m.pending.Add(int32(s.pieces))
	for i := range s.pieces {
		from, to := s.bounds(i)
		p := piece{of: m}
		if s.size <= len(m.buf) {
			p.Buf = m.buf[from:to]
		}
		c.bulk[s.worker(i)].Load().give(p)
	}
}

// arrived looks at what the lead worker received: a message, or notice of one.
func (c *comm) arrived(p *piece) {
	m := p.of
	m.size = p.N
	if p.Done && p.Tag != 0 {
		s, ok := parseStripe(p.Tag)
		for i := 0; ok && i < s.width; i++ {
			ok = c.bulk[i].Load() != nil
		}
		if ok {
			m.size = s.size
			c.spread(m, s)
		} else {
			c.report(fmt.Errorf("the peer sent the garbled notice %#x", p.Tag))
			m.result.Store(int32(RemoteError))
		}
	}
	if m.size > len(m.buf) {
		c.network.Log.Warn("a message is longer than its receive; do the ranks agree on the count and the type?",
			"peer", c.lead.link.peer, "message_bytes", m.size, "receive_bytes", len(m.buf))
		m.result.Store(int32(InvalidUsage))
	}
	c.finished(p)
}

// finished hands the request back to NCCL with its last piece.
func (c *comm) finished(p *piece) {
	m := p.of
	if !p.Done {
		m.result.Store(int32(RemoteError))
	}
	if m.pending.Add(-1) == 0 {
		m.request.Size = uint64(m.size)
		m.request.Result.Store(m.result.Load())
	}
}

// report logs the first failure; the rest follow from it.
func (c *comm) report(err error) {
	if !c.reported.Swap(true) {
		c.network.Log.Warn(err.Error(), "peer", c.lead.link.peer)
	}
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
	c.cancel()
	c.mu.Lock()
	workers := c.workers
	c.workers = nil
	c.mu.Unlock()
	c.network.removeService(bulkSecret(c.lead.link))
	for _, w := range workers { // the lead first, since it wakes the others
		w.stop()
	}
	c.bulkDialer.Wait()

	aborted := c.busyIn(0, ^uintptr(0))
	var closing sync.WaitGroup
	for _, w := range workers {
		_ = errors.Join(w.parker.Close(), w.wakeup.Close()) // neither holds data
		if aborted {
			w.link.close(wait.Ended)
			continue
		}
		closing.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), c.network.Timeout)
			defer cancel()
			w.link.close(ctx)
		})
	}
	c.queue.Stopped.Store(1)
	closed := make(chan struct{})
	c.network.tasks.Go(func() {
		closing.Wait()
		close(closed)
	})
	select {
	case <-closed:
	case <-time.After(closeWait):
	}
}

func (c *comm) close() {
	c.stop()
	c.free()
}

func (c *comm) free() { _ = unix.Munmap(c.mapping) } // it cannot fail on a whole mapping
