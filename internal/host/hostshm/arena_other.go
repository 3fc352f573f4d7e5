//go:build !linux

package hostshm

import "errors"

// Only Linux has regions, so nothing reaches these.

func share([]byte, int, Extent) error       { return errors.ErrUnsupported }
func detach([]byte, int, int64) error       { return errors.ErrUnsupported }
func unshare([]byte) error                  { return errors.ErrUnsupported }
func mapExtent(int, Extent) ([]byte, error) { return nil, errors.ErrUnsupported }
func unmap([]byte)                          {}
