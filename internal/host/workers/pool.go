// Package workers keeps the threads that use a rank's spare cores. They drive the lanes of
// its connections, and share its long sums and copies.
package workers

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

const (
	// yieldFor is how long a worker looks for more work before it parks. It outlasts the gaps
	// within a call, and a GPU's copies between two calls, since waking takes about as long.
	yieldFor = 250 * time.Microsecond

	// A longer yield shows that the core is not spare: OpenMP's threads spin between their loops,
	// for one. Its worker only hinders them, so it is left out of computations for a multiple
	// of that time. Spinning to keep the core is far worse.
	leftOutFactor, longestLeftOut = 32, time.Second
)

// Lane is a connection that one worker drives.
type Lane interface {
	Step() (moved bool)

	// Arm is that of a [transport.Conn].
	Arm(watch []transport.Watch) (_ []transport.Watch, ok bool)
}

// Pool is up to [transport.MaxWorkers] workers. Each starts when it is first needed.
type Pool struct {
	mu      sync.Mutex
	workers [transport.MaxWorkers]atomic.Pointer[Worker]
	closed  atomic.Bool // set under mu
	running sync.WaitGroup

	computation computation
}

// Worker is one goroutine of a pool.
type Worker struct {
	pool   *Pool
	index  int
	lanes  atomic.Pointer[[]Lane] // replaced under Pool.mu, never changed
	asleep atomic.Bool
	parker *wait.Parker
	watch  []transport.Watch

	started      time.Time
	leftOutUntil atomic.Int64 // nanoseconds after that
}

// Worker returns one by its index. It fails if the process has no descriptor left.
func (p *Pool) Worker(index int) (*Worker, error) {
	if w := p.workers[index].Load(); w != nil && !p.closed.Load() {
		return w, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return nil, errors.New("the workers have stopped")
	}
	if p.workers[index].Load() == nil {
		parker, err := wait.New()
		if err != nil {
			return nil, err
		}
		w := &Worker{pool: p, index: index, parker: parker, started: time.Now()}
		w.lanes.Store(new([]Lane))
		p.workers[index].Store(w)
		p.running.Go(w.run)
	}
	return p.workers[index].Load(), nil
}

// Close ends the workers.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed.Store(true)
	for i := range p.workers {
		if w := p.workers[i].Load(); w != nil {
			w.Wake()
		}
	}
	p.mu.Unlock()
	p.running.Wait()
}

// Attach has w drive l.
func (w *Worker) Attach(l Lane) {
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	w.lanes.Store(new(append(slices.Clone(*w.lanes.Load()), l)))
}

// Detach takes l from w, which may be in one last step of it.
func (w *Worker) Detach(l Lane) {
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	w.lanes.Store(new(slices.DeleteFunc(slices.Clone(*w.lanes.Load()), func(other Lane) bool { return other == l })))
	w.Wake() // it may be asleep on the lane's descriptors
}

// Asleep reports whether w is parked, or about to be.
func (w *Worker) Asleep() bool { return w.asleep.Load() }

// Wake follows the handing over of work.
func (w *Worker) Wake() {
	if w.Asleep() && w.asleep.Swap(false) {
		w.parker.Wake()
	}
}

// offer is Wake for work that can do without w.
func (w *Worker) offer() {
	if w.Asleep() && time.Since(w.started) > time.Duration(w.leftOutUntil.Load()) {
		w.Wake()
	}
}

// run has no wait.Backoff, which reads the clock too seldom to time each yield.
func (w *Worker) run() {
	defer w.parker.Close()
	for worked := w.started; !w.pool.closed.Load(); {
		moved := w.step()
		switch now := time.Now(); {
		case moved:
			worked = now
		case now.Sub(worked) < yieldFor:
			wait.Yield()
			w.yielded(time.Since(now))
		case w.park(wait.Nap(worked)):
			worked = time.Now()
		}
	}
}

func (w *Worker) yielded(took time.Duration) {
	if took > yieldFor {
		w.leftOutUntil.Store(int64(time.Since(w.started) + min(leftOutFactor*took, longestLeftOut)))
	}
}

func (w *Worker) step() (moved bool) {
	moved = w.pool.computation.claim(w.index)
	for _, l := range *w.lanes.Load() {
		if l.Step() {
			moved = true
			w.pool.computation.claim(w.index)
		}
	}
	return moved
}

// park sleeps until there may be work, unless a last look finds some. It reports whether it found any, or was woken for it.
func (w *Worker) park(nap time.Duration) (needed bool) {
	w.asleep.Store(true)
	limit := time.Hour
	w.watch = w.watch[:0]
	for _, l := range *w.lanes.Load() {
		var sure bool
		w.watch, sure = l.Arm(w.watch)
		if !sure {
			limit = nap
		}
	}
	moved := w.step()
	if !moved && !w.pool.closed.Load() {
		w.parker.Sleep(w.watch, limit)
	}
	return !w.asleep.Swap(false) || moved
}
