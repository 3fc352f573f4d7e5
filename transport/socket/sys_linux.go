package socket

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	keepIdle   = unix.TCP_KEEPIDLE
	pollHangUp = unix.POLLRDHUP
)

// The calls that move data never block, so they skip the scheduler.

func sysRecv(fd int, b []byte) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), 0, 0, 0)
	return int(n), errno
}

func sysSend(fd int, head, body []byte) (int, syscall.Errno) {
	if len(body) == 0 {
		return sendFlags(fd, head, 0)
	}
	parts := [2]unix.Iovec{{Base: &head[0]}, {Base: &body[0]}}
	parts[0].SetLen(len(head))
	parts[1].SetLen(len(body))
	message := unix.Msghdr{Iov: &parts[0], Iovlen: 2}
	n, _, errno := syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
	return int(n), errno
}

func sendFlags(fd int, b []byte, flags uintptr) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
		flags|unix.MSG_NOSIGNAL, 0, 0)
	return int(n), errno
}

// prepareDial lets connections to different peers share a source port.
func prepareDial(fd int) { setOption(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1) }

func pin(fd int, device string) error { return unix.BindToDevice(fd, device) }

func congestion(fd int) string {
	name, _ := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
	return name
}

func setCongestion(fd int, name string) {
	var text [16]byte
	n := copy(text[:], name)
	_, _, _ = syscall.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION,
		uintptr(unsafe.Pointer(&text)), uintptr(n), 0)
}

// disconnect discards what is queued and sends a reset, by connecting to no address.
func disconnect(fd int) {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	_ = unix.Shutdown(fd, unix.SHUT_RDWR)
}

// unconfirmed reports whether the peer's kernel has yet to acknowledge some bytes.
func unconfirmed(fd int) bool {
	n, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	return err == nil && n > 0
}

// silent reports whether the peer's kernel has stopped answering. Unlike
// TCP_USER_TIMEOUT, it lets a slow reader keep its window shut.
func silent(fd int) bool {
	const tries, milliseconds = 3, 1500
	var info unix.TCPInfo
	size := uint32(unix.SizeofTCPInfo)
	_, _, errno := syscall.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return errno == 0 && max(info.Retransmits, info.Probes) >= tries && info.Last_ack_recv >= milliseconds
}
