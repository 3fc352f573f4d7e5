//go:build !amd64

package cacheline

import (
	"sync/atomic"
	"unsafe"
)

// Claim is a hint that this processor goes without.
func Claim(unsafe.Pointer, int) {}

// Spin looks at word for about as long as on amd64, where each look pauses, and
// reports whether it has reached level.
func Spin(word *atomic.Uint64, level uint64, looks int) bool {
	const perPause = 16
	for range perPause * looks {
		if word.Load() >= level {
			return true
		}
	}
	return false
}
