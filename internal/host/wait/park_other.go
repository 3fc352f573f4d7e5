//go:build !linux

package wait

import (
	"errors"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

// Parker sleeps in poll(2). One goroutine sleeps at a time.
type Parker struct {
	fds          []unix.PollFd
	reader, bell *os.File // a pipe
	readerFD     int32
	woken        atomic.Bool
}

// New returns a Parker.
func New() (*Parker, error) {
	reader, bell, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	return &Parker{reader: reader, bell: bell, readerFD: int32(reader.Fd())}, nil
}

// Sleep returns when a descriptor is ready or limit has passed, or sooner.
func (p *Parker) Sleep(watch []transport.Watch, limit time.Duration) {
	p.fds = append(p.fds[:0], unix.PollFd{Fd: p.readerFD, Events: unix.POLLIN})
	for _, w := range watch {
		fd := unix.PollFd{Fd: int32(w.FD), Events: unix.POLLIN}
		if w.Write {
			fd.Events |= unix.POLLOUT
		}
		p.fds = append(p.fds, fd)
	}
	_, _ = unix.Poll(p.fds, int(max(limit.Milliseconds(), 1))) // an early return is harmless
	if p.fds[0].Revents != 0 {
		_, _ = p.reader.Read(make([]byte, 1))
		p.woken.Store(false)
	}
}

// Wake ends the current Sleep, or else the next. Any goroutine may call it.
func (p *Parker) Wake() {
	if !p.woken.Swap(true) {
		_, _ = p.bell.Write([]byte{0}) // it fails only once nobody can sleep
	}
}

// Close releases the pipe.
func (p *Parker) Close() error { return errors.Join(p.bell.Close(), p.reader.Close()) }

// Yield lets other goroutines run.
func Yield() { runtime.Gosched() }

// Home does nothing where threads cannot choose their processor.
type Home struct{ CPU int }

// Yielded does nothing.
func (*Home) Yielded() {}
