// Package forkfd marks the sockets that a forked child must not keep.
//
// A C or Python host may fork without exec, as data loaders do. If the child
// kept a rank's sockets open, the peers would not see the rank die. The C
// library closes every marked descriptor in the child.
package forkfd

import (
	"errors"
	"net"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Signal is the mark: the signal that F_SETSIG names for a descriptor. It is
// never raised, since no descriptor here asks for O_ASYNC.
const Signal = 61

// Mark marks a connection or listener, and with it every copy of its
// descriptor. Without the mark a death is only noticed later, so Mark ignores
// errors, and values that have no descriptor.
func Mark(socket any) {
	if runtime.GOOS == "linux" {
		const setSig = 10 // F_SETSIG, which only Linux has
		_, _ = fcntl(socket, setSig, Signal)
	}
}

// Detach marks conn, and returns a non-blocking copy of its descriptor that Go's
// poller does not know. The caller still closes conn.
func Detach(conn net.Conn) (fd int, err error) {
	Mark(conn)
	return fcntl(conn, unix.F_DUPFD_CLOEXEC, 0)
}

func fcntl(socket any, command, arg int) (result int, err error) {
	conn, ok := socket.(syscall.Conn)
	if !ok {
		return -1, errors.ErrUnsupported
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return -1, err
	}
	if failed := raw.Control(func(fd uintptr) { result, err = unix.FcntlInt(fd, command, arg) }); failed != nil {
		return -1, failed
	}
	return result, err
}
