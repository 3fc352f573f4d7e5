package wait

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

func TestHomeActsWhenItsCoreIsShared(t *testing.T) {
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	free, fixed := Home{CPU: AnyCPU}, Home{CPU: NoCPU}
	var done atomic.Bool
	var threads sync.WaitGroup
	for _, h := range []*Home{&free, &fixed} {
		threads.Go(func() {
			runtime.LockOSThread() // so that the thread, and its affinity, end with the goroutine
			if err := unix.SchedSetaffinity(0, &one); err != nil {
				t.Error(err)
			}
			for yields := 0; yields < 1e6 && !done.Load(); yields++ {
				Yield()
				h.Yielded()
				done.CompareAndSwap(false, h.backoff != 0)
			}
		})
	}
	threads.Wait()
	if free.backoff == 0 || fixed.backoff != 0 {
		t.Errorf("with AnyCPU it became %+v, and with NoCPU %+v", free, fixed)
	}
}
