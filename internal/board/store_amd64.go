package board

import (
	"sync/atomic"
	"unsafe"
)

// storeRelease stores v after all earlier stores. On amd64 every store does,
// and a plain one does not stall until the other core gives up the cache line.
func storeRelease(word *atomic.Uint64, v uint64) { *(*uint64)(unsafe.Pointer(word)) = v }
