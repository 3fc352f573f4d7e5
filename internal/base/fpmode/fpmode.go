// Package fpmode makes arithmetic independent of the thread's floating-point mode.
//
// Go assumes IEEE 754's defaults, but C code in the process may flush subnormals,
// round another way or trap. A thread inherits the mode of its maker, and a
// goroutine can be moved to any thread at any time. So whatever ranks must compute
// alike is done between Default and Restore.
package fpmode

import "runtime"

// Mode is the value of MXCSR on amd64, and of FPCR on arm64. Elsewhere it has no effect.
type Mode uint32

// Default gives the calling goroutine the default mode, and returns the thread's.
// Goroutines that it starts do not get that.
func Default() Mode {
	runtime.LockOSThread()
	m := get()
	if m&^flags != standard {
		set(standard)
	}
	return m
}

// Restore ends the Default that returned m.
//
// A goroutine that is preempted while it is locked costs two switches of thread,
// so this has no preemption check.
//
//go:nosplit
func (m Mode) Restore() {
	if m&^flags != standard {
		set(m)
	}
	runtime.UnlockOSThread()
}

// Early is a Default that is begun while its goroutine has to spin anyway, since
// reading the mode takes a fifth as long as a cache line from another core.
type Early struct {
	mode  Mode
	begun bool
}

// Begin must be followed by Default or Cancel, before the goroutine sleeps or returns to its caller.
func (e *Early) Begin() { *e = Early{Default(), true} }

// Default is the package's, unless it can take over from Begin. e may be nil.
func (e *Early) Default() Mode {
	if e == nil || !e.begun {
		return Default()
	}
	e.begun = false
	return e.mode
}

// Cancel undoes Begin, unless Default has taken over.
func (e *Early) Cancel() {
	if e.begun {
		e.Default().Restore()
	}
}

// With runs f in a mode, as a C caller might, and reports whether f left it so.
func With(m Mode, f func()) (kept bool) {
	defer Default().Restore()
	defer set(standard)
	set(m)
	f()
	return get()&^flags == m
}
