package exec

import (
	"encoding/binary"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

const (
	// A mailbox's goroutine stays away for a pause after a caller has driven the mailbox.
	// The pause grows while callers keep coming, and nothing depends on the goroutine.
	shortestPause, longestPause = time.Millisecond, 16 * time.Millisecond

	idleSleep = time.Second
)

// mailbox is this rank's end of the messages to one peer, or from it, on a link of their
// own. A blocking call drives it until that call would park. At other times the
// mailbox's own goroutine does.
type mailbox struct {
	*Messages
	link    *link.Link
	inbound bool
	advance func() (moved bool) // the inbox's or the outbox's; needs mu and conn

	mu           sync.Mutex
	conn         transport.Conn // nil until it is ready, and once the mailbox has stopped
	stopped      bool
	lost         error // why, if the link failed
	wholeLimit   int
	out, in      transport.Request
	words        [acceptBytes]byte // what out holds, if not a message
	sending      bool
	receiving    bool
	borrowed     bool   // the connection has a caller's buffer
	posted, seen uint64 // frames
	moves        uint64
	visited      bool // by a caller, since the goroutine last looked

	calls, bytes counter
	misses       atomic.Uint32 // calls since spinning last paid

	dependents atomic.Int32 // calls that count on the goroutine
	fresh      atomic.Bool  // one has just been started, so spinning may pay
	wake       chan struct{}
	parked     atomic.Pointer[wait.Parker]

	watched mailboxWatch
}

func (box *mailbox) open(m *Messages, peer int, inbound bool, advance func() bool) {
	box.Messages, box.inbound = m, inbound
	box.link = m.Links.Get(peer, link.Between(m.Rank, peer, inbound))
	box.advance = advance
	box.wake = make(chan struct{}, 1)
	m.goroutines.Go(box.serve)
}

func (box *mailbox) send(e envelope, buf []byte, onGPU bool) {
	box.out.Buf, box.out.Tag = buf, uint64(e)
	box.out.Done, box.out.GPU = false, onGPU
	box.sending = true
	box.posted++
	box.conn.Send(&box.out)
}

func (box *mailbox) sendWords(e envelope, words ...uint64) {
	buf := box.words[:0]
	for _, word := range words {
		buf = binary.LittleEndian.AppendUint64(buf, word)
	}
	box.send(e, buf, false)
}

func (box *mailbox) receive(buf []byte, onGPU bool) {
	box.in.Buf, box.in.GPU = buf, onGPU
	box.in.Done = false
	box.receiving = true
	box.conn.Recv(&box.in)
}

// poll reports whether bytes moved. An error is final, so one that comes with a
// finished request can wait for the next poll.
func (box *mailbox) poll() bool {
	moved, err := box.conn.Poll()
	if err != nil && (!box.sending || !box.out.Done) && (!box.receiving || !box.in.Done) {
		box.stop(err)
	}
	return moved
}

// stop ends the mailbox, which then touches no call or buffer. lost may be nil.
func (box *mailbox) stop(lost error) {
	if box.stopped {
		return
	}
	box.stopped, box.lost = true, lost
	box.conn = nil
	if box.borrowed {
		box.link.Abort()
	}
}

// step advances the mailbox once. It needs mu.
func (box *mailbox) step() bool {
	if box.conn == nil || !box.advance() {
		return false
	}
	box.moves++
	return true
}

// drive is step for any goroutine but the mailbox's own. A caller that will be back
// for more says so with stays.
func (box *mailbox) drive(stays bool) bool {
	if !box.mu.TryLock() {
		return false
	}
	box.visited = box.visited || stays
	moved := box.step()
	box.unlock(moved)
	return moved
}

// unlock wakes the mailbox's goroutine if what that sleeps on may be out of date.
func (box *mailbox) unlock(changed bool) {
	box.mu.Unlock()
	if changed && box.parked.Load() != nil {
		box.rouse()
	}
}

func (box *mailbox) rouse() {
	signal(box.wake)
	if parker := box.parked.Load(); parker != nil {
		parker.Wake()
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// handOver makes the mailbox's goroutine take over at once.
func (box *mailbox) handOver() {
	box.mu.Lock()
	box.visited = false
	box.mu.Unlock()
	box.rouse()
}

func (box *mailbox) needed() bool {
	return box.dependents.Load() > 0 || box.inbound && box.anyDependents.Load() > 0
}

// serve is the mailbox's goroutine. An inbox is read even with no receive open, since
// that is what buffers a message on any transport.
func (box *mailbox) serve() {
	select {
	case <-box.link.Ready:
	case <-box.closing:
		return
	}
	box.mu.Lock()
	if box.link.Err != nil {
		box.stop(box.link.Err)
	} else if !box.stopped {
		box.conn, box.wholeLimit = box.link.Conn, wholeLimit(box.link.Transport)
	}
	box.mu.Unlock()

	s := server{mailbox: box, timer: time.NewTimer(idleSleep), home: wait.Home{CPU: box.PreferredCPU}, active: time.Now()}
	defer s.close()
	for pause := shortestPause; ; {
		box.mu.Lock()
		stopped, visited := box.stopped, box.visited
		box.visited = false
		box.mu.Unlock()
		switch needed := box.needed(); {
		case stopped:
			return
		case !needed && !box.inbound:
			<-box.wake
		case visited && needed:
			s.rest(shortestPause)
		case visited:
			s.rest(pause)
			pause = min(2*pause, longestPause)
		default:
			pause = shortestPause
			s.work(needed)
		}
	}
}

// server is what a mailbox's goroutine keeps to itself.
type server struct {
	*mailbox
	timer  *time.Timer
	parker *wait.Parker
	watch  []transport.Watch
	home   wait.Home
	active time.Time // when bytes last moved
}

func (s *server) rest(limit time.Duration) {
	s.timer.Reset(limit)
	select {
	case <-s.wake:
	case <-s.timer.C:
	}
}

// work drives the mailbox until it has slept once, or is better left to callers.
func (s *server) work(needed bool) {
	Background.Add(1)
	backoff := s.backoff(true)
	spins, progressed := false, false
	for {
		s.mu.Lock()
		moved := s.step()
		// Whoever has been served may be back, and can then receive without a copy.
		s.visited = s.visited || needed && !s.needed()
		leave := s.visited || s.stopped
		s.mu.Unlock()
		progressed = progressed || moved
		if leave {
			Background.Add(-1)
			s.active = time.Now()
			return
		}
		if moved || s.fresh.Load() && s.fresh.Swap(false) {
			spins = needed
			backoff.Reset()
			continue
		}
		stage := backoff.Next()
		if !spins || stage == wait.Parking {
			break
		}
		if stage == wait.Yielding {
			s.yield(&s.home)
		}
	}
	Background.Add(-1)
	if progressed {
		s.active = time.Now()
	}
	s.park(needed)
}

func (s *server) park(needed bool) {
	if s.parker == nil {
		s.parker, _ = wait.New() // with no descriptor to spare, it naps
	}
	s.parked.Store(s.parker)
	defer s.parked.Store(nil)
	sure := false
	s.mu.Lock()
	if s.conn != nil {
		s.watch, sure = s.conn.Arm(s.watch[:0])
	}
	moved := s.step()
	stopped := s.stopped
	s.mu.Unlock()

	limit := wait.Nap(s.active)
	switch {
	case moved || stopped:
		s.active = time.Now()
		return
	case s.parker == nil:
		s.rest(limit)
		return
	case sure && needed:
		limit = max(limit, checkEvery)
	case sure:
		limit = idleSleep
	}
	select {
	case <-s.wake:
		s.active = time.Now()
	default:
		s.parker.Sleep(s.watch, limit)
	}
}

func (s *server) close() {
	s.timer.Stop()
	if s.parker != nil {
		_ = s.parker.Close() // nothing is lost with an idle epoll set
	}
}
