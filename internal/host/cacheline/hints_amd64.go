package cacheline

import (
	"sync/atomic"
	"unsafe"
)

// Claim starts to fetch the lines at p for writing, and does not wait for them.
//
//go:noescape
func Claim(p unsafe.Pointer, bytes int)

// Spin looks at word up to looks times, at least once, and reports whether it
// has reached level. It pauses between looks, which lets the writer keep the line
// and spares this core a flushed pipeline.
//
//go:noescape
func Spin(word *atomic.Uint64, level uint64, looks int) bool
