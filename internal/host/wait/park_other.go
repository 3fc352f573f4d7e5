//go:build !linux

package wait

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

// Parker sleeps in poll(2). One goroutine sleeps at a time.
type Parker struct{ fds []unix.PollFd }

// New returns a Parker.
func New() (*Parker, error) { return &Parker{}, nil }

// Sleep returns when a descriptor is ready or limit has passed, or sooner.
func (p *Parker) Sleep(watch []transport.Watch, limit time.Duration) {
	p.fds = p.fds[:0]
	for _, w := range watch {
		fd := unix.PollFd{Fd: int32(w.FD), Events: unix.POLLIN}
		if w.Write {
			fd.Events |= unix.POLLOUT
		}
		p.fds = append(p.fds, fd)
	}
	_, _ = unix.Poll(p.fds, int(max(limit.Milliseconds(), 1))) // an early return is harmless
}

// Close does nothing.
func (p *Parker) Close() error { return nil }

// Yield lets other goroutines run.
func Yield() { runtime.Gosched() }

// Home does nothing where threads cannot choose their processor.
type Home struct{ CPU int }

// Yielded does nothing.
func (*Home) Yielded() {}
