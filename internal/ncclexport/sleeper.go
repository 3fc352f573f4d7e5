//go:build linux

package ncclexport

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

// A sleeper parks one goroutine until its bell rings or a descriptor is ready.
// It parks in Go's poller, so a thousand idle connections hold no thread.
type sleeper struct {
	asleep *atomic.Uint32 // lets those with work skip the bell
	bell   int
	epoll  *os.File
	fd     int
	raw    syscall.RawConn
	woken  func(fd uintptr) bool
	events [8]unix.EpollEvent
}

func newSleeper(asleep *atomic.Uint32) (*sleeper, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("eventfd: %w", err)
	}
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("epoll_create: %w", err), unix.Close(bell))
	}
	// Edge-triggered, each ring is one event, and the count is never read.
	err = errors.Join(unix.SetNonblock(fd, true),
		unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, bell, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}))
	s := &sleeper{asleep: asleep, bell: bell, fd: fd, epoll: os.NewFile(uintptr(fd), "epoll")}
	s.woken = func(uintptr) bool {
		n, _ := unix.EpollWait(fd, s.events[:], 0)
		return n != 0
	}
	if err == nil {
		s.raw, err = s.epoll.SyscallConn()
	}
	if err != nil {
		s.close()
		return nil, fmt.Errorf("epoll: %w", err)
	}
	return s, nil
}

// ring follows the handing over of work.
func (s *sleeper) ring() {
	if s.asleep.Swap(0) != 0 {
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		_, _ = unix.Write(s.bell, one[:]) // fails only at a count of 2^64
	}
}

// watch adds descriptors for the next sleep, and reports whether it could.
func (s *sleeper) watch(watches []transport.Watch) bool {
	for _, w := range watches {
		s.events[0] = unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT}
		if w.Write {
			s.events[0].Events |= unix.EPOLLOUT
		}
		if unix.EpollCtl(s.fd, unix.EPOLL_CTL_MOD, w.FD, &s.events[0]) != nil &&
			unix.EpollCtl(s.fd, unix.EPOLL_CTL_ADD, w.FD, &s.events[0]) != nil {
			return false
		}
	}
	return true
}

func (s *sleeper) sleep() { _ = s.raw.Read(s.woken) } // fails only after close

func (s *sleeper) close() {
	_ = s.epoll.Close()
	_ = unix.Close(s.bell)
}
