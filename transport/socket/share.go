package socket

import (
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/host/workers"
	"github.com/weftccl/weft/transport"
)

// A long message is shared among workers. The connection itself then carries only a
// notice, an empty segment with flagShared, which keeps the message's place in the order.
// Both ends cut the message into the same chunks, and each lane carries one.
const (
	// minChunk is the least that is worth a worker. It is well over copyLimit, so that
	// no chunk is Done before it is acknowledged.
	minChunk = 128 << 10

	// maxShared bounds the shared messages that are open in each direction.
	maxShared = 16

	// progressEvery is how often a driver hears that the lanes are moving. It must, to tell
	// a long transfer from a stall; but each time keeps it from sleeping for a while.
	progressEvery = 10 * time.Millisecond
)

// chunksOf returns among how many of the lanes so many bytes are shared.
func chunksOf(bytes, lanes int) int { return min(lanes, bytes/minChunk) }

// sharing is a connection's use of workers. conn.mu guards what is not atomic.
type sharing struct {
	width int // the lanes that both ends want: 0, or at least 2
	lanes []*lane
	inUse atomic.Pointer[[]*lane] // set once all have had a session

	asked, carried, stopped bool // they have been dialled; have had a chunk; are closed

	sends, receives sharedQueue

	progressed atomic.Bool
	reported   time.Time

	wakeup *wait.Event
	asleep atomic.Bool // the driver may be, on wakeup
}

// ready returns the lanes that a send may use.
func (sh *sharing) ready() []*lane {
	if lanes := sh.inUse.Load(); lanes != nil {
		return *lanes
	}
	return nil
}

// sharedMessage is the progress of one message's chunks.
type sharedMessage struct {
	chunks     []chunk
	unfinished atomic.Int32
	failure    atomic.Pointer[error]
}

// sharedQueue is the shared messages of one direction. They are retired in order.
type sharedQueue struct {
	messages   []sharedMessage
	head, tail int
}

func (q *sharedQueue) full() bool { return q.tail-q.head == maxShared }

func (q *sharedQueue) oldest() *sharedMessage {
	if q.head == q.tail {
		return nil
	}
	return &q.messages[q.head%maxShared]
}

// retire drops the oldest message, if it has finished.
func (q *sharedQueue) retire() bool {
	finished := q.oldest().unfinished.Load() == 0
	if finished {
		q.head++
	}
	return finished
}

// hand gives a message to the lanes from first on. If its size is more than buf holds, they drop it.
func (sh *sharing) hand(q *sharedQueue, buf []byte, size, first int) {
	width := len(sh.lanes)
	if q.messages == nil {
		q.messages = make([]sharedMessage, maxShared)
		for i := range q.messages {
			q.messages[i].chunks = make([]chunk, width)
		}
	}
	sh.carried = true
	m := &q.messages[q.tail%maxShared]
	q.tail++
	count := chunksOf(size, width)
	m.unfinished.Store(int32(count))
	for i := range count {
		from, to := workers.Bounds(size, count, i)
		k := &m.chunks[i]
		*k = chunk{of: m, length: to - from, receive: q == &sh.receives}
		if size <= len(buf) {
			k.Buf = buf[from:to]
		}
		sh.lanes[wrap(first+i, width)].give(k)
	}
}

// firstLane chooses where the chunks of a send begin. The same workers go on with the
// same bytes, as in a computation, unless they are busy and the message would leave others idle.
func (sh *sharing) firstLane(size int) (first int) {
	const busy = 2 // one send may only be waiting for its acknowledgement
	if chunksOf(size, sh.width) < sh.width && sh.lanes[0].shared.sending.Load() >= busy {
		for i, l := range sh.lanes {
			if l.shared.sending.Load() < sh.lanes[first].shared.sending.Load() {
				first = i
			}
		}
	}
	return first
}

// shares reports whether to send a message of this length by the lanes.
func (c *conn) shares(length int) bool {
	if chunksOf(length, c.sharing.width) < 2 {
		return false
	}
	c.wantLanes()
	return c.sharing.ready() != nil
}

// HasWorkers implements transport.Sharer.
func (c *conn) HasWorkers() bool { return c.sharing.width > 0 }

// Share implements transport.Sharer. The work is cut as a message is, so that each worker
// gets the bytes that it has received, or will send.
func (c *conn) Share(work transport.Work, bytes int) {
	count := chunksOf(bytes, len(c.sharing.ready()))
	c.e.workers.Share(work, bytes, count, count)
}

// takeNotice has the lanes fill r.
func (c *conn) takeNotice(h *header, r *transport.Request) error {
	sh := &c.sharing
	if len(sh.lanes) < sh.width || sh.stopped || chunksOf(int(h.size), sh.width) < 2 || h.offset >= uint32(sh.width) || c.rx.filled > 0 {
		return protocolError("the notice %+v does not fit %d lanes", *h, len(sh.lanes))
	}
	sh.hand(&sh.receives, r.Buf, int(h.size), int(h.offset))
	return nil
}

// madeProgress reports, now and then, that the lanes have moved bytes.
func (sh *sharing) madeProgress() bool {
	if !sh.progressed.Load() || time.Since(sh.reported) < progressEvery {
		return false
	}
	sh.progressed.Store(false)
	sh.reported = time.Now()
	return true
}

// arm has the next shared message that ends wake the driver.
func (sh *sharing) arm(watch []transport.Watch) []transport.Watch {
	if sh.sends.oldest() == nil && sh.receives.oldest() == nil {
		return watch
	}
	sh.wakeup.Clear()
	sh.asleep.Store(true)
	return append(watch, transport.Watch{FD: int(*sh.wakeup)})
}

func (sh *sharing) wakeDriver() {
	if sh.asleep.Load() && sh.asleep.Swap(false) {
		sh.wakeup.Signal()
	}
}

// free follows the closing of the lanes.
func (sh *sharing) free() {
	if sh.wakeup != nil {
		_ = sh.wakeup.Close() // it holds no data
	}
	sh.wakeup = nil
	sh.lanes = nil
	sh.sends, sh.receives = sharedQueue{}, sharedQueue{}
}
