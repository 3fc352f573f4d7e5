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

// OfferOrFail needs Linux.
func OfferOrFail([32]byte, *Segment, func(error)) (io.Closer, error) { return nil, errNotLinux }

// OfferToPeer needs Linux.
func OfferToPeer(context.Context, [32]byte, *Segment, func() error) (*PeerSocket, error) {
	return nil, errNotLinux
}

// Fetch needs Linux.
func Fetch(context.Context, [32]byte, int) (*Segment, error) { return nil, errNotLinux }

// FetchFromPeer needs Linux.
func FetchFromPeer(context.Context, [32]byte, int) (*Segment, *PeerSocket, error) {
	return nil, nil, errNotLinux
}

// NewWaker needs Linux.
func NewWaker([32]byte, int) (*Waker, error) { return nil, errNotLinux }

// Waker and PeerSocket are never made here; they let callers compile.
type (
	Waker      struct{ absent }
	PeerSocket struct{ absent }
)

type absent struct{}

func (absent) FD() int      { return -1 }
func (absent) Close() error { return nil }

func (*Waker) Wake(int)         {}
func (*Waker) Drain()           {}
func (*PeerSocket) Wake()       {}
func (*PeerSocket) Drain() bool { return false }
func (*PeerSocket) Alive() bool { return false }

// MaxFileSize is 0, since there are no segments.
func MaxFileSize() int64 { return 0 }

// Reserve fails on this system.
func Reserve(int, int64, int64) error { return errors.ErrUnsupported }

// Release fails on this system.
func Release(int, int64, int64) error { return errors.ErrUnsupported }
