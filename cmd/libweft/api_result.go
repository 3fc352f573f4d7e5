package main

// #include "api.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/engine"
	"github.com/weftccl/weft/internal/host/wait"
)

// handles maps the numbers that C holds to a *comm, *request or *memory. Unlike
// a pointer, a stale number can be told from a live one.
var (
	handles    sync.Map
	lastHandle atomic.Int64
)

func newHandle(value any) C.int64_t {
	handle := C.int64_t(lastHandle.Add(1))
	handles.Store(handle, value)
	return handle
}

func lookUp[T any](handle C.int64_t, kind string) (T, error) {
	value, _ := handles.Load(handle)
	found, ok := value.(T)
	if !ok {
		return found, badArgument("%d is not an open %s", handle, kind)
	}
	return found, nil
}

func badArgument(format string, args ...any) error {
	return &weft.ArgumentError{Call: "bad argument", Err: fmt.Errorf(format, args...)}
}

func checkMode(mode C.weft_mode) error {
	if mode > C.WEFT_START {
		return badArgument("mode %d is neither WEFT_BLOCK nor WEFT_START", int32(mode))
	}
	return nil
}

// outcome turns err into a result. It must run on the thread that gets the result.
func outcome(err error) C.weft_result {
	if err == nil {
		return C.WEFT_OK
	}
	code := C.WEFT_ERR_FAILED
	rank, member := -1, -1
	if _, ok := errors.AsType[*weft.MismatchError](err); ok {
		code = C.WEFT_ERR_MISMATCH
	} else if guilty, ok := errors.AsType[*weft.RankError](err); ok {
		code = C.WEFT_ERR_RANK
		rank, member = guilty.Rank, guilty.ID
	} else if errors.As(err, new(*weft.ArgumentError)) {
		code = C.WEFT_ERR_ARGUMENT
	}
	text := err.Error()
	C.weft_set_error((*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text)), C.int(rank), C.int(member))
	return C.weft_result(code)
}

// A request is work that goes on after its call has returned.
type request struct {
	done   <-chan struct{}
	wait   func() error
	cancel func()

	transfer   *weft.Request // nil for any other work
	collective bool          // on host memory

	hasCallback atomic.Bool
}

var errCancelled = errors.New("a call was cancelled")

func (r *request) finished() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

func duration(seconds float64) time.Duration {
	return time.Duration(min(seconds, math.MaxInt32) * float64(time.Second))
}

func init() { engine.CallersAreThreads = true }

// endsSoon gives a short call the time to end, since a thread that sleeps is slow to wake.
func (r *request) endsSoon() bool {
	for backoff := (wait.Backoff{YieldFor: 200 * time.Microsecond}); r.collective && backoff.Next() != wait.Parking; wait.Yield() {
		if r.finished() {
			return true
		}
	}
	return false
}

func (r *request) finishesWithin(seconds float64) bool {
	if r.finished() || seconds == 0 || r.endsSoon() {
		return r.finished()
	}
	ctx, cancel := context.WithTimeout(context.Background(), duration(seconds))
	defer cancel()
	if r.transfer != nil {
		_ = r.transfer.WaitContext(ctx) // a receive's timeout counts only such waits
		return r.finished()
	}
	select {
	case <-r.done:
		return true
	case <-ctx.Done():
		return false
	}
}

//export weftWait
func weftWait(handle C.weft_result, seconds C.double) C.weft_result {
	r, err := lookUp[*request](handle, "request")
	switch {
	case err != nil:
		return outcome(err)
	case r.hasCallback.Load():
		return outcome(errHasCallback)
	case math.IsNaN(float64(seconds)):
		return outcome(badArgument("the time to wait is NaN"))
	case seconds < 0:
		r.endsSoon()
	case !r.finishesWithin(float64(seconds)):
		return handle
	}
	defer handles.Delete(handle)
	return outcome(r.wait())
}

var errHasCallback = badArgument("the request was given to weft_on_done, whose function gets its outcome")

//export weftOnDone
func weftOnDone(handle C.weft_result, done C.weft_callback, user C.uintptr_t) C.weft_result {
	r, err := lookUp[*request](handle, "request")
	switch {
	case done == nil:
		return outcome(badArgument("the function to call is NULL"))
	case err != nil:
		return outcome(err)
	case r.hasCallback.Swap(true):
		return outcome(errHasCallback)
	}
	go func() {
		<-r.done // unlike wait, this lets a receive stand for ever
		err := r.wait()
		handles.Delete(handle)
		runtime.LockOSThread() // which holds the error's text
		defer runtime.UnlockOSThread()
		C.weft_call_back(done, user, outcome(err))
	}()
	return C.WEFT_OK
}

//export weftCancel
func weftCancel(handle C.weft_result) C.weft_result {
	r, err := lookUp[*request](handle, "request")
	if err == nil && !r.finished() {
		r.cancel()
	}
	return outcome(err)
}
