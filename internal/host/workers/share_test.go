package workers

import (
	"bytes"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
)

// counting adds one to each byte, once so many chunks have begun.
type counting struct {
	bytes    []byte
	together int32
	begun    atomic.Int32
}

func (w *counting) Do(_, from, to int) {
	for w.begun.Add(1); w.begun.Load() < w.together; {
		time.Sleep(time.Millisecond)
	}
	for i := from; i < to; i++ {
		w.bytes[i]++
	}
}

func share(t *testing.T, p *Pool, size, chunks int, together int32) {
	t.Helper()
	w := &counting{bytes: make([]byte, size), together: together}
	p.Share(w, size, chunks, chunks-1)
	if ones := bytes.Count(w.bytes, []byte{1}); ones != size {
		t.Errorf("%d bytes of %d were computed once", ones, size)
	}
}

// parked waits until a worker is, and forgets whether it has lost its core to another test.
func parked(t *testing.T, p *Pool, index int) *Worker {
	t.Helper()
	w, err := p.Worker(index)
	if err == nil {
		err = wait.Until(t.Context(), func() (bool, error) { return w.Asleep(), nil })
	}
	if err != nil {
		t.Fatal(err)
	}
	w.leftOutUntil.Store(0)
	return w
}

func TestWorkersWakeAndRunAtOnce(t *testing.T) {
	var p Pool
	defer p.Close()
	for _, size := range []int{4 * chunkAlign, 5*chunkAlign - 1, 70*chunkAlign + 5} {
		for i := range 3 {
			parked(t, &p, i)
		}
		share(t, &p, size, 4, 4)
	}
}

func TestAWorkerThatLostItsCoreIsWokenOnlyForMessages(t *testing.T) {
	w := &Worker{started: time.Now()} // with no goroutine, nothing else changes its state
	var err error
	if w.parker, err = wait.New(); err != nil {
		t.Fatal(err)
	}
	defer w.parker.Close()
	for _, tc := range []struct {
		yield time.Duration
		call  func()
		wakes bool
	}{{yieldFor, w.offer, true}, {time.Hour, w.offer, false}, {time.Hour, w.Wake, true}} {
		w.asleep.Store(true)
		w.yielded(tc.yield)
		tc.call()
		if w.Asleep() == tc.wakes {
			t.Errorf("after a yield of %v, woken is %v", tc.yield, !tc.wakes)
		}
	}
}

func TestCallersShareAPool(t *testing.T) {
	var p Pool
	defer p.Close()
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for range 200 {
				share(t, &p, 9*chunkAlign+1, 3, 1)
			}
		})
	}
	callers.Wait()
}

func TestTheCallerWorksAloneIfNoWorkerCanStart(t *testing.T) {
	var p Pool
	p.Close()
	share(t, &p, 8*chunkAlign, 4, 1)
}
