//go:build !race && !noPlainStore

package cacheline

import (
	"sync/atomic"
	"unsafe"
)

// Publish stores v after all earlier stores, but is no fence for later loads. On
// amd64 a plain store does that, and does not stall while the line is fetched.
func Publish(word *atomic.Uint64, v uint64) { *(*uint64)(unsafe.Pointer(word)) = v }
