package shmem

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Tether joins two processes. Its descriptor becomes readable when the other
// one rings, closes it or dies. No method blocks or allocates.
type Tether struct{ fd int }

// newTether takes a copy of the socket, out of the reach of Go's poller.
func newTether(conn net.Conn) (*Tether, error) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return nil, errors.New("the connection is not a socket")
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	t := &Tether{}
	var dupErr error
	err = raw.Control(func(fd uintptr) { t.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, dupErr); err != nil {
		return nil, fmt.Errorf("keep the doorbell: %w", withRemedy(err))
	}
	return t, nil
}

// FD returns the descriptor to sleep on.
func (t *Tether) FD() int { return t.fd }

// Ring wakes the other end. If its socket is full, it is awake already.
func (t *Tether) Ring() { _ = sendByte(t.fd, nil, 0) }

// Drain takes back the rings so far, and reports whether the other end is there.
func (t *Tether) Drain() (alive bool) {
	_, alive = receive(t.fd)
	return alive
}

// Alive reports whether the other end is there, and leaves its rings in place.
func (t *Tether) Alive() bool {
	fd, now := unix.PollFd{Fd: int32(t.fd), Events: unix.POLLRDHUP}, unix.Timespec{}
	_, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fd)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return errno != 0 || fd.Revents == 0
}

// Close ends the tether, even if a forked child holds a copy of it.
func (t *Tether) Close() error {
	if t.fd >= 0 {
		_ = unix.Shutdown(t.fd, unix.SHUT_RDWR) // The other end may have done so.
	}
	return closeOnce(&t.fd)
}

func sendByte(fd int, to *unix.RawSockaddrUnix, length uintptr) unix.Errno {
	var b byte
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&b)), 1,
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, uintptr(unsafe.Pointer(to)), length)
	return errno
}

// receive reads and drops a few bytes, or one datagram.
func receive(fd int) (got, open bool) {
	var buf [256]byte
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&buf)), uintptr(len(buf)), unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return false, errno == unix.EAGAIN || errno == unix.EINTR
	}
	return true, n > 0
}
