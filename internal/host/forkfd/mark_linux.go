package forkfd

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// Mark marks a connection or listener, and with it every copy of its
// descriptor. Without the mark a death is only noticed later, so Mark ignores
// errors, and values that have no descriptor.
func Mark(socket any) {
	conn, ok := socket.(syscall.Conn)
	if !ok {
		return
	}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETSIG, Signal) })
	}
}
