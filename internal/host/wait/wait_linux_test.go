package wait

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftccl/weft/transport"
)

func TestBackoffStages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := Backoff{Spins: 3, YieldFor: time.Millisecond, MinYields: 64}
		for range 2 {
			var polls [3]int
			for polls[Parking] < 2 {
				polls[b.Next()]++
				time.Sleep(100 * time.Microsecond)
			}
			if polls != [3]int{3, 63, 2} || b.Nap() != 5*time.Millisecond/16 {
				t.Errorf("polls by stage %v, then a nap of %v", polls, b.Nap())
			}
			b.Reset()
		}
	})
}

func TestUntilEndsWithItsContext(t *testing.T) {
	if err := Until(Ended, func() (bool, error) { return false, nil }); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestEventWakesAParkedGoroutine(t *testing.T) {
	event, err1 := NewEvent()
	parker, err2 := New()
	if err := errors.Join(err1, err2); err != nil {
		t.Fatal(err)
	}
	defer event.Close()
	defer parker.Close()
	watch := []transport.Watch{{FD: int(event)}}
	time.AfterFunc(time.Millisecond, event.Signal)
	parker.Sleep(watch, time.Hour)
	event.Clear()
	start := time.Now()
	parker.Sleep(watch, 5*time.Millisecond)
	if slept := time.Since(start); slept < 5*time.Millisecond {
		t.Errorf("a cleared event woke it after %v", slept)
	}
}
