package shm

// prefetchForWrite starts to bring p into this core's cache, ready for stores.
//
//go:noescape
func prefetchForWrite(p []byte)
