// Package wait is the one way in which weft waits for a peer: it spins, then
// yields its core between polls, then parks on descriptors. On Linux it does so
// without allocating or holding a thread.
package wait
