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
	canShare    = false // it needs wait.Event
)

func sysRecv(fd int, first, _ []byte) (int, syscall.Errno) { return withErrno(unix.Read(fd, first)) }

func sendParts(fd int, _ bool, head, body, tail []byte) (int, error) {
	return ioResult(withErrno(unix.Writev(fd, [][]byte{head, body, tail})))
}

func withErrno(n int, err error) (int, syscall.Errno) {
	errno, _ := errors.AsType[syscall.Errno](err)
	return n, errno
}

// prepareDial has the kernel drop a stream whose packets get no answer.
func prepareDial(fd int) { setOption(fd, unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, 3) }

func pin(int, string) error { return errors.ErrUnsupported }

func disablePacing(int) {}

func bbrOnShortPath(int) bool { return false }

func acknowledgeNow(int) {}

func unsent(int) bool { return true }

func unacknowledged(fd int) bool {
	n, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_NWRITE)
	return err != nil || n > 0
}

func disconnect(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RDWR) }

func halfClosed(fd int) bool {
	const closeWait = 5 // TCPS_CLOSE_WAIT
	info, err := unix.GetsockoptTCPConnectionInfo(fd, unix.IPPROTO_TCP, unix.TCP_CONNECTION_INFO)
	return err == nil && info.State == closeWait
}

func silent(int) bool { return false }

// Only Linux can splice pages to a socket, so this pool is always empty.
type (
	pipePool struct{}
	pipe     struct{ held int }
)

func (*pipePool) get() *pipe { return nil }

func (*pipePool) close() {}

func (*pipe) release() {}

func (*outgoing) splice(int) (moved bool, err error) { return false, errors.ErrUnsupported }
