package socket

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// workerYieldFor is how long a worker looks for more work before it parks. It
// outlasts the gaps within a call, since waking takes tens of microseconds.
const workerYieldFor = 100 * time.Microsecond

// workerPool is an endpoint's workers. Each starts when a connection first needs it.
type workerPool struct {
	mu      sync.Mutex
	workers [transport.MaxWorkers]*worker
	closed  bool
	running sync.WaitGroup

	computation computation
}

// worker is a goroutine that drives one lane of each connection.
type worker struct {
	index       int
	computation *computation
	lanes       atomic.Pointer[[]*lane] // replaced under workerPool.mu, never changed
	records     recordPool              // its own, so that they stay in its cache
	sending     atomic.Int32            // chunks, on all its lanes
	asleep      atomic.Bool
	stopping    atomic.Bool
	parker      *wait.Parker
	watch       []transport.Watch
}

// attach gives l to a worker.
func (p *workerPool) attach(index int, l *lane) (*worker, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errors.New("the endpoint is closed")
	}
	w := p.workers[index]
	if w == nil {
		parker, err := wait.New()
		if err != nil {
			return nil, err
		}
		w = &worker{index: index, computation: &p.computation, parker: parker}
		w.lanes.Store(new([]*lane))
		p.workers[index] = w
		p.running.Go(w.run)
	}
	w.lanes.Store(new(append(slices.Clone(*w.lanes.Load()), l)))
	return w, nil
}

func (p *workerPool) detach(l *lane) {
	p.mu.Lock()
	defer p.mu.Unlock()
	others := slices.DeleteFunc(slices.Clone(*l.worker.lanes.Load()), func(other *lane) bool { return other == l })
	l.worker.lanes.Store(&others)
	l.worker.wake() // it may be asleep on the lane's descriptors
}

func (p *workerPool) close() {
	p.mu.Lock()
	p.closed = true
	for _, w := range p.workers {
		if w != nil {
			w.stopping.Store(true)
			w.wake()
		}
	}
	p.mu.Unlock()
	p.running.Wait()
}

// wake follows the handing over of work.
func (w *worker) wake() {
	if w.asleep.Load() && w.asleep.Swap(false) {
		w.parker.Wake()
	}
}

func (w *worker) run() {
	defer w.parker.Close()
	backoff := wait.Backoff{YieldFor: workerYieldFor}
	for !w.stopping.Load() {
		switch backoff.After(w.step()) {
		case wait.Spinning:
		case wait.Yielding:
			wait.Yield()
		case wait.Parking:
			if w.park(backoff.Nap()) {
				backoff.Reset()
			}
		}
	}
}

func (w *worker) step() (moved bool) {
	moved = w.computation.claim(w.index)
	for _, l := range *w.lanes.Load() {
		if l.open.Load() > 0 {
			moved = l.step() || moved
			moved = w.computation.claim(w.index) || moved
		}
	}
	return moved
}

// park sleeps until there may be work, unless a last look finds some.
func (w *worker) park(nap time.Duration) (moved bool) {
	w.asleep.Store(true)
	defer w.asleep.Store(false)
	limit := time.Hour
	w.watch = w.watch[:0]
	for _, l := range *w.lanes.Load() {
		var sure bool
		w.watch, sure = l.arm(w.watch)
		if !sure {
			limit = nap
		}
	}
	moved = w.step()
	if !moved && !w.stopping.Load() {
		w.parker.Sleep(w.watch, limit)
	}
	return moved
}
