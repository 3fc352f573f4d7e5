package shmem

import (
	"fmt"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/forkfd"
)

// PeerSocket joins two processes. Its descriptor becomes readable when the other
// one calls Wake, closes it or dies. No method blocks or allocates.
type PeerSocket struct{ fd int }

func newPeerSocket(conn net.Conn) (*PeerSocket, error) {
	fd, err := forkfd.Detach(conn)
	if err != nil {
		return nil, fmt.Errorf("keep the socket to the peer: %w", withRemedy(err))
	}
	return &PeerSocket{fd}, nil
}

// FD returns the descriptor to sleep on.
func (p *PeerSocket) FD() int { return p.fd }

// Wake wakes the other end. If its socket is full, it is awake already.
func (p *PeerSocket) Wake() { _ = sendByte(p.fd, nil, 0) }

// Drain consumes the wake-ups so far, and reports whether the other end is there.
func (p *PeerSocket) Drain() (alive bool) {
	_, alive = receive(p.fd)
	return alive
}

// Alive reports whether the other end is there, and leaves its wake-ups in place.
func (p *PeerSocket) Alive() bool {
	fd := unix.PollFd{Fd: int32(p.fd), Events: unix.POLLRDHUP}
	var now unix.Timespec
	_, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fd)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return errno != 0 || fd.Revents == 0
}

// Close ends the socket, even if a forked child holds a copy of it.
func (p *PeerSocket) Close() error {
	if p.fd >= 0 {
		_ = unix.Shutdown(p.fd, unix.SHUT_RDWR) // The other end may have done so.
	}
	return closeOnce(&p.fd)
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
