package socket

import (
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	keepIdle    = unix.TCP_KEEPIDLE
	pollHangUp  = unix.POLLRDHUP
	canCoalesce = true
	canShare    = true
)

// The calls that move data never block, so they skip the scheduler.

func sysRecv(fd int, first, second []byte) (int, syscall.Errno) {
	if len(second) == 0 {
		n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&first[0])), uintptr(len(first)), 0, 0, 0)
		return int(n), errno
	}
	parts := [...]unix.Iovec{iovec(first), iovec(second)}
	message := unix.Msghdr{Iov: &parts[0], Iovlen: 2}
	n, _, errno := syscall.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&message)), 0)
	return int(n), errno
}

// sendParts writes as much of the parts as the kernel takes. With more, their end
// may wait to share a packet with the next write.
func sendParts(fd int, more bool, head, body, tail []byte) (int, error) {
	var flags uintptr
	if more {
		flags = unix.MSG_MORE
	}
	if len(body)+len(tail) == 0 {
		return ioResult(sendFlags(fd, head, flags))
	}
	parts := [...]unix.Iovec{iovec(head), iovec(body), iovec(tail)}
	message := unix.Msghdr{Iov: &parts[0], Iovlen: 3}
	n, _, errno := syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&message)), flags|unix.MSG_NOSIGNAL)
	return ioResult(int(n), errno)
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

func sendFlags(fd int, b []byte, flags uintptr) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
		flags|unix.MSG_NOSIGNAL, 0, 0)
	return int(n), errno
}

// prepareDial lets connections to different peers share a source port.
func prepareDial(fd int) { setOption(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1) }

func pin(fd int, device string) error { return unix.BindToDevice(fd, device) }

// disablePacing picks the congestion control that every Linux offers to every user.
// Others may space packets out with timers, which only slows a path within a host.
func disablePacing(fd int) {
	_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
}

// bbrOnShortPath reports whether a connection inside a data centre has BBR. That paces
// at the rate last seen, which bursts that share a link keep far too low. A long path
// needs BBR more, and another algorithm, such as DCTCP, was chosen for the fabric.
func bbrOnShortPath(fd int) bool {
	const shortPath = 5000 // microseconds
	name, nameErr := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
	info, infoErr := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	return nameErr == nil && infoErr == nil && strings.HasPrefix(name, "bbr") && info.Min_rtt < shortPath
}

// acknowledgeNow sends the acknowledgement that the kernel is delaying, if any.
func acknowledgeNow(fd int) { setOption(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) }

// unsent reports whether some bytes may have yet to leave.
func unsent(fd int) bool {
	n, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQNSD)
	return err != nil || n > 0
}

// unacknowledged reports whether the peer's kernel may lack some bytes.
func unacknowledged(fd int) bool {
	n, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	return err != nil || n > 0
}

// disconnect discards what is queued and sends a reset, by connecting to no address.
func disconnect(fd int) {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	_ = unix.Shutdown(fd, unix.SHUT_RDWR)
}

// halfClosed reports whether the peer has closed the stream, with a FIN and no reset.
func halfClosed(fd int) bool {
	fds := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
	_, _ = unix.Poll(fds[:], 0)
	return fds[0].Revents == unix.POLLRDHUP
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
