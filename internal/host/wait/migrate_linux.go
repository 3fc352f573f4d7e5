package wait

import (
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/tuning"
)

// Home spreads ranks evenly over the processors that they share.
//
// Ranks that yield never sleep, so the kernel is slow to separate two that have
// landed on one processor, and every other rank runs at their pace. A rank that
// keeps losing its processor at yields therefore moves to the one assigned to it.
// It is not pinned: its affinity is restored at once. With AnyCPU it sleeps for a
// moment instead, and the kernel wakes it on an idle processor.
type Home struct {
	CPU int // or NoCPU or AnyCPU

	yields   int
	switches int64
	notUntil time.Time
	backoff  time.Duration
}

const (
	yieldsPerCheck = 32

	// Moves grow rarer while the kernel keeps undoing them, since it may know of
	// other work on that processor.
	firstBackoff = 200 * time.Microsecond
	lastBackoff  = time.Second
)

var migrates = tuning.PreferredCPU.On()

// Yielded is called after each Yield.
func (h *Home) Yielded() {
	h.yields++
	if h.yields%yieldsPerCheck == 0 && h.CPU != NoCPU && migrates {
		h.check()
	}
}

func (h *Home) check() {
	var cpu uint32
	unix.RawSyscallNoError(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0)
	var usage unix.Rusage
	if int(cpu) == h.CPU || unix.Getrusage(unix.RUSAGE_THREAD, &usage) != nil {
		return
	}
	lost := usage.Nivcsw - h.switches
	h.switches = usage.Nivcsw
	now := time.Now()
	// Now and then any thread is preempted, which is no reason to sleep.
	rarely := h.CPU == AnyCPU && (lost < yieldsPerCheck/2 || h.yields == yieldsPerCheck)
	if lost == 0 || rarely || now.Before(h.notUntil) {
		return
	}
	if now.Sub(h.notUntil) > 8*h.backoff {
		h.backoff = firstBackoff
	}
	h.notUntil = now.Add(h.backoff)
	h.backoff = min(2*h.backoff, lastBackoff)

	if h.CPU == AnyCPU {
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 1}, nil) // a signal only ends it sooner
		return
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed, home unix.CPUSet
	home.Set(h.CPU)
	if unix.SchedGetaffinity(0, &allowed) == nil && allowed.IsSet(h.CPU) && unix.SchedSetaffinity(0, &home) == nil {
		_ = unix.SchedSetaffinity(0, &allowed) // it was this thread's a moment ago
	}
}
