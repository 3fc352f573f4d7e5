package ncclnet

import (
	"runtime"

	"github.com/weftccl/weft/internal/host/dl"
)

// A thread is one OS thread, which lasts while it has users. aws-ofi-nccl makes an
// endpoint for each thread that calls listen or connect, and a goroutine has no fixed one.
// The library's lock covers it.
type thread struct {
	users int
	work  chan func()
}

func (t *thread) retain() {
	t.users++
	if t.users > 1 {
		return
	}
	work := make(chan func())
	t.work = work
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for f := range work {
			f()
		}
	}()
}

func (t *thread) release() {
	t.users--
	if t.users == 0 {
		close(t.work)
	}
}

func (t *thread) call(fn uintptr, args []uintptr) uint32 {
	t.retain() // a connection may be closed after its endpoint
	defer t.release()
	code := make(chan uint32)
	t.work <- func() { code <- uint32(dl.Call(fn, args...)) }
	return <-code
}
