//go:build !linux

package shmem

import (
	"context"
	"errors"
	"fmt"
	"io"
)

var errNotLinux = fmt.Errorf("shared memory needs Linux: %w", errors.ErrUnsupported)

// Create needs Linux.
func Create(int) (*Segment, error) { return nil, errNotLinux }

// Offer needs Linux.
func Offer([32]byte, *Segment) (io.Closer, error) { return nil, errNotLinux }

// OfferTethered needs Linux.
func OfferTethered(context.Context, [32]byte, *Segment, func() error) (*Tether, error) {
	return nil, errNotLinux
}

// Fetch needs Linux.
func Fetch(context.Context, [32]byte, int) (*Segment, error) { return nil, errNotLinux }

// FetchTethered needs Linux.
func FetchTethered(context.Context, [32]byte, int) (*Segment, *Tether, error) {
	return nil, nil, errNotLinux
}

// NewBell needs Linux.
func NewBell([32]byte, int) (*Bell, error) { return nil, errNotLinux }

// Bell and Tether are never made here; they let callers compile.
type (
	Bell   struct{ absent }
	Tether struct{ absent }
)

type absent struct{}

func (absent) FD() int      { return -1 }
func (absent) Close() error { return nil }

func (*Bell) Ring(int)      {}
func (*Bell) Drain()        {}
func (*Tether) Ring()       {}
func (*Tether) Drain() bool { return false }
func (*Tether) Alive() bool { return false }
