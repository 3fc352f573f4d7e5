package socket

import (
	"io"
	"syscall"

	"golang.org/x/sys/unix"
)

func closeFD(fd int) { _ = unix.Close(fd) }

// setOption is for options that only help: a kernel may lack any of them.
func setOption(fd, level, name, value int) { _ = unix.SetsockoptInt(fd, level, name, value) }

// tune sets up a session's socket. Keep-alives notice a dead rail under an idle
// stream, and are quick if there is another rail to move to.
func tune(fd int, local, hasSpare bool) {
	idle, count := 3, 3
	if hasSpare {
		idle, count = 1, 2
	}
	setOption(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	setOption(fd, unix.IPPROTO_TCP, keepIdle, idle)
	setOption(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, 1)
	setOption(fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, count)
	setOption(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
	if useReno && (local || bbrOnShortPath(fd)) {
		disablePacing(fd)
	}
}

// reset ends a stream at once, and keeps its descriptor.
func reset(fd int) {
	_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	disconnect(fd)
}

// ioResult turns "try again" into no bytes and no error.
func ioResult(n int, errno syscall.Errno) (int, error) {
	switch errno {
	case 0:
		return n, nil
	case unix.EAGAIN, unix.EINTR, unix.ENOBUFS:
		return 0, nil
	default:
		return 0, errno
	}
}

// recv reads what has arrived into first and then second, which are not both empty.
func recv(fd int, first, second []byte) (int, error) {
	if len(first) == 0 {
		first, second = second, nil
	}
	n, errno := sysRecv(fd, first, second)
	if n == 0 && errno == 0 {
		return 0, io.EOF
	}
	return ioResult(n, errno)
}

// send writes as much of b as the kernel takes.
func send(fd int, b []byte) (int, error) { return sendParts(fd, false, b, nil, nil) }

func readable(fd int) bool {
	fds := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	n, _ := unix.Poll(fds[:], 0)
	return n > 0
}

// hungUp reports whether any of the streams has ended, even behind unread data.
func hungUp(fds []int) bool {
	var room [1 + maxStreams]unix.PollFd
	polled := room[:len(fds)]
	for i, fd := range fds {
		polled[i] = unix.PollFd{Fd: int32(fd), Events: pollHangUp}
	}
	n, _ := unix.Poll(polled, 0)
	return n > 0
}
