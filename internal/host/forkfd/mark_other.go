//go:build !linux

package forkfd

// Mark does nothing on this system.
func Mark(any) {}
