package socket

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	keepIdle    = unix.TCP_KEEPALIVE
	pollHangUp  = unix.POLLHUP
	canCoalesce = false // it needs acknowledgeNow
)

func sysRecv(fd int, b []byte) (int, syscall.Errno) { return withErrno(unix.Read(fd, b)) }

func sysSend(fd int, head, body []byte) (int, syscall.Errno) {
	n, errno := withErrno(unix.Write(fd, head))
	if n == len(head) && len(body) > 0 {
		more, _ := unix.Write(fd, body) // an error comes again on the next call
		n += max(more, 0)
	}
	return n, errno
}

func withErrno(n int, err error) (int, syscall.Errno) {
	errno, _ := errors.AsType[syscall.Errno](err)
	return n, errno
}

// prepareDial has the kernel drop a stream whose packets get no answer.
func prepareDial(fd int) { setOption(fd, unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, 3) }

func pin(int, string) error { return errors.ErrUnsupported }

func disablePacing(int) {}

func openWindow(int) {}

func acknowledgeNow(int) {}

func unsent(int) bool { return true }

func disconnect(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RDWR) }

func unconfirmed(fd int) bool {
	n, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_NWRITE)
	return err == nil && n > 0
}

func silent(int) bool { return false }

// Only Linux can splice pages to a socket, so this pool is always empty.
type (
	pipePool struct{}
	pipe     struct{}
)

func (*pipePool) get() *pipe { return nil }

func (*pipePool) close() {}

func (*pipe) release() {}

func (*outgoing) splice(int, []byte) (done, moved bool, err error) {
	return false, false, errors.ErrUnsupported
}
