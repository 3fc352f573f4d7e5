package socket

import (
	"net"
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// workMin is the shortest piece that is worth waking a worker for.
	workMin = 128 << 10

	// A worker that has just finished stays awake for the next piece, on a
	// machine with at least lingerCores.
	workerLinger = 100 * time.Microsecond
	lingerCores  = 8
)

// transfer is one piece going into or out of a socket.
type transfer interface {
	// step does what can be done without waiting.
	step(fd int) (done, moved bool, err error)
}

// deputy lets a worker goroutine run a lane's transfer in place of the driver.
// Workers never take the connection's lock.
type deputy struct {
	handed bool // the transfer is the worker's until advance reports its end
	jobs   chan struct{}
	busy   atomic.Bool
	err    error // the worker's, while it is busy
}

func (d *deputy) hand(s *session, fd int, t transfer, writes bool) {
	if d.jobs == nil {
		d.jobs = make(chan struct{}, 1)
		s.working.Go(func() { d.work(s, fd, t, writes) })
	}
	d.handed = true
	d.busy.Store(true)
	d.jobs <- struct{}{}
}

// advance steps the transfer, or sees whether the worker has finished it.
func (d *deputy) advance(fd int, t transfer) (done, moved bool, err error) {
	switch {
	case !d.handed:
		return t.step(fd)
	case d.busy.Load():
		return false, false, nil
	}
	d.handed = false
	return d.err == nil, d.err == nil, d.err
}

func (d *deputy) work(s *session, fd int, t transfer, writes bool) {
	lingers := runtime.GOMAXPROCS(0) >= lingerCores
	for range d.jobs {
		d.err = complete(s, fd, t, writes)
		d.busy.Store(false)
		for start := time.Now(); lingers && len(d.jobs) == 0 && time.Since(start) < workerLinger; {
			runtime.Gosched()
		}
	}
}

func complete(s *session, fd int, t transfer, writes bool) error {
	for !s.ended.Load() {
		done, moved, err := t.step(fd)
		if done || err != nil {
			return err
		}
		if !moved {
			await(fd, writes)
		}
	}
	return net.ErrClosed
}

// dismiss lets the worker, if there is one, exit after its transfer.
func (d *deputy) dismiss() {
	if d.jobs != nil {
		close(d.jobs)
	}
}
