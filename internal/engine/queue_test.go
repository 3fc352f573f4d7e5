package engine

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/engine/exec"
)

func TestQueueKeepsOrderBehindABlockingCall(t *testing.T) {
	var ran []int
	abandoned := make(chan int, 1)
	q := queue{
		waits:   new(exec.Waits),
		run:     func(_ context.Context, call *exec.Call) error { ran = append(ran, call.Count); return nil },
		abandon: func(_ context.Context, s exec.Signature) error { abandoned <- s.Count; return nil },
	}
	push := func(ctx context.Context, count int, blocks bool) *Request {
		return q.push(ctx, &exec.Call{Signature: exec.Signature{Count: count}}, blocks)
	}
	if !q.enter() || q.enter() {
		t.Fatal("exactly one blocking call must get an idle queue")
	}
	ctx, cancel := context.WithCancel(t.Context())
	push(t.Context(), 1, false)
	last := push(ctx, 2, false)
	cancel()
	if count := <-abandoned; count != 2 {
		t.Errorf("call %d was abandoned", count)
	}
	overlap := push(t.Context(), 3, true).Wait()
	q.leave()
	err := last.Wait()
	q.close()
	if closed := push(t.Context(), 4, false).Wait(); err != nil || !slices.Equal(ran, []int{1, 2}) ||
		!errors.Is(overlap, errOverlap) || !errors.Is(closed, errs.ErrClosed) {
		t.Errorf("ran %v with %v; overlapping: %v; after close: %v", ran, err, overlap, closed)
	}
}

func TestAGoroutineThatStandsByTakesTheNextShortCall(t *testing.T) {
	CallersAreThreads = true
	defer func() { CallersAreThreads = false }()
	standing, offered := make(chan struct{}), make(chan bool)
	q := queue{
		waits: new(exec.Waits),
		run:   func(context.Context, *exec.Call) error { return nil },
		rest: func(over func() bool) {
			standing <- struct{}{}
			<-standing
			offered <- over()
		},
	}
	start := func(count int) *Request {
		return q.push(t.Context(), &exec.Call{Signature: exec.Signature{Count: count}}, false)
	}
	first := start(1)
	<-standing
	if !first.ended() || !q.enter() {
		t.Fatal("a goroutine that stands by must leave the queue idle")
	}
	q.leave()
	long := start(shortCall + 1)
	standing <- struct{}{}
	if !<-offered || long.Wait() != nil {
		t.Error("the second call went to another goroutine")
	}
}
