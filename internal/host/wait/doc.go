// Package wait puts a goroutine to sleep on descriptors that Go's poller does
// not otherwise watch, on Linux without allocating or holding a thread.
package wait
