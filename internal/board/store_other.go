//go:build !amd64

package board

import "sync/atomic"

// storeRelease stores v after all earlier stores.
func storeRelease(word *atomic.Uint64, v uint64) { word.Store(v) }
