//go:build !linux

package wait

import "errors"

// Event exists only on Linux.
type Event int

// NewEvent fails.
func NewEvent() (Event, error) { return -1, errors.ErrUnsupported }

// Signal does nothing.
func (Event) Signal() {}

// Clear does nothing.
func (Event) Clear() {}

// Close does nothing.
func (Event) Close() error { return nil }
