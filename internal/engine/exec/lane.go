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
	// A lane's goroutine stays away for a pause after a caller has driven the lane.
	// The pause grows while callers keep coming, and nothing depends on the goroutine.
	shortestPause, longestPause = time.Millisecond, 16 * time.Millisecond

	idleSleep = time.Second
)

// lane is this rank's end of the messages to one peer, or from it, on a link of their
// own. A blocking call drives it until that call would park. At other times the
// lane's own goroutine does.
type lane struct {
	*Messages
	link    *link.Link
	inbound bool
	advance func() (moved bool) // the inbox's or the outbox's; needs mu and conn

	mu           sync.Mutex
	conn         transport.Conn // nil until it is ready, and once the lane has stopped
	stopped      bool
	lost         error // why, if the link failed
	wholeLimit   int
	out, in      transport.Request
	word         [8]byte // what out holds, if not a message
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

	watched laneWatch
}

func (l *lane) open(m *Messages, peer int, inbound bool, advance func() bool) {
	l.Messages, l.inbound = m, inbound
	l.link = m.Links.Get(peer, link.Between(m.Rank, peer, inbound))
	l.advance = advance
	l.wake = make(chan struct{}, 1)
	m.goroutines.Go(l.serve)
}

func (l *lane) send(e envelope, buf []byte) {
	l.out.Buf, l.out.Tag = buf, uint64(e)
	l.out.Done = false
	l.sending = true
	l.posted++
	l.conn.Send(&l.out)
}

func (l *lane) sendWord(e envelope, word uint64) {
	binary.LittleEndian.PutUint64(l.word[:], word)
	l.send(e, l.word[:])
}

func (l *lane) receive(buf []byte) {
	l.in.Buf = buf
	l.in.Done = false
	l.receiving = true
	l.conn.Recv(&l.in)
}

// poll reports whether bytes moved. An error is final, so one that comes with a
// finished request can wait for the next poll.
func (l *lane) poll() bool {
	moved, err := l.conn.Poll()
	if err != nil && (!l.sending || !l.out.Done) && (!l.receiving || !l.in.Done) {
		l.stop(err)
	}
	return moved
}

// stop ends the lane, which then touches no call or buffer. lost may be nil.
func (l *lane) stop(lost error) {
	if l.stopped {
		return
	}
	l.stopped, l.lost = true, lost
	l.conn = nil
	if l.borrowed {
		l.link.Abort()
	}
}

// step advances the lane once. It needs mu.
func (l *lane) step() bool {
	if l.conn == nil || !l.advance() {
		return false
	}
	l.moves++
	return true
}

// drive is step for any goroutine but the lane's own. A caller that will be back
// for more says so with stays.
func (l *lane) drive(stays bool) bool {
	if !l.mu.TryLock() {
		return false
	}
	l.visited = l.visited || stays
	moved := l.step()
	l.unlock(moved)
	return moved
}

// unlock wakes the lane's goroutine if what that sleeps on may be out of date.
func (l *lane) unlock(changed bool) {
	l.mu.Unlock()
	if changed && l.parked.Load() != nil {
		l.rouse()
	}
}

func (l *lane) rouse() {
	signal(l.wake)
	if parker := l.parked.Load(); parker != nil {
		parker.Wake()
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// handOver makes the lane's goroutine take over at once.
func (l *lane) handOver() {
	l.mu.Lock()
	l.visited = false
	l.mu.Unlock()
	l.rouse()
}

func (l *lane) needed() bool {
	return l.dependents.Load() > 0 || l.inbound && l.anyDependents.Load() > 0
}

// serve is the lane's goroutine. An inbox is read even with no receive open, since
// that is what buffers a message on any transport.
func (l *lane) serve() {
	select {
	case <-l.link.Ready:
	case <-l.closing:
		return
	}
	l.mu.Lock()
	if l.link.Err != nil {
		l.stop(l.link.Err)
	} else if !l.stopped {
		l.conn, l.wholeLimit = l.link.Conn, wholeLimit(l.link.Transport)
	}
	l.mu.Unlock()

	s := server{lane: l, timer: time.NewTimer(idleSleep), home: wait.Home{CPU: l.PreferredCPU}, active: time.Now()}
	defer s.close()
	for pause := shortestPause; ; {
		l.mu.Lock()
		stopped, visited := l.stopped, l.visited
		l.visited = false
		l.mu.Unlock()
		switch needed := l.needed(); {
		case stopped:
			return
		case !needed && !l.inbound:
			<-l.wake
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

// server is what a lane's goroutine keeps to itself.
type server struct {
	*lane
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

// work drives the lane until it has slept once, or is better left to callers.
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
