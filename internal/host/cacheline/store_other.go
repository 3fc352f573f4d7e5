//go:build !amd64 || race || noPlainStore

package cacheline

import "sync/atomic"

// Publish stores v after all earlier stores.
func Publish(word *atomic.Uint64, v uint64) { word.Store(v) }
