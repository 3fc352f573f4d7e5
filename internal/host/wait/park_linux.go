package wait

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

// Parker sleeps on an epoll set, which is itself watched by Go's poller. The
// descriptors are in the set only during Sleep, so that their traffic wakes no
// thread at other times. One goroutine sleeps at a time.
type Parker struct {
	epoll  int
	file   *os.File
	raw    syscall.RawConn
	ready  func(uintptr) bool
	events [1]unix.EpollEvent
	woken  atomic.Bool
}

// New returns a Parker, which holds one descriptor.
func New() (*Parker, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(epoll, true); err != nil {
		return nil, errors.Join(os.NewSyscallError("fcntl", err), unix.Close(epoll))
	}
	p := &Parker{epoll: epoll, file: os.NewFile(uintptr(epoll), "epoll")}
	if p.raw, err = p.file.SyscallConn(); err != nil {
		return nil, errors.Join(err, p.file.Close())
	}
	p.ready = func(uintptr) bool {
		n, _ := unix.EpollWait(p.epoll, p.events[:], 0)
		return n != 0
	}
	return p, nil
}

// Sleep returns when a descriptor is ready or limit has passed, or sooner.
func (p *Parker) Sleep(watch []transport.Watch, limit time.Duration) {
	for _, w := range watch {
		p.events[0].Events = unix.EPOLLIN
		if w.Write {
			p.events[0].Events |= unix.EPOLLOUT
		}
		err := unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, w.FD, &p.events[0])
		if err == unix.EEXIST && w.Write {
			err = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_MOD, w.FD, &p.events[0])
		}
		if err != nil {
			// A connection may swap descriptors at any moment; poll it again soon.
			limit = min(limit, time.Millisecond)
		}
	}
	if p.file.SetReadDeadline(time.Now().Add(limit)) != nil {
		time.Sleep(min(limit, time.Millisecond))
	} else if !p.woken.Load() {
		_ = p.raw.Read(p.ready) // its only error is the deadline
	}
	p.woken.Store(false)
	for _, w := range watch {
		_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, w.FD, nil) // a closed descriptor has left already
	}
}

// Wake ends the current Sleep, or else the next. Any goroutine may call it.
func (p *Parker) Wake() {
	if !p.woken.Swap(true) {
		_ = p.file.SetReadDeadline(time.Unix(1, 0)) // it fails only once nobody can sleep
	}
}

// Close releases the descriptor.
func (p *Parker) Close() error { return p.file.Close() }

// Yield offers this thread's core to any other that is waiting for it.
func Yield() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
