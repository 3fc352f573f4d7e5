package mesh

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// waitOnDescriptor sleeps until the process or ctx ends. It returns false at
// once if the kernel cannot do that.
func (p process) waitOnDescriptor(ctx context.Context) bool {
	fd, err := unix.PidfdOpen(p.pid, 0)
	if err != nil {
		return false
	}
	_ = unix.SetNonblock(fd, true) // so that Go's poller takes it; otherwise Read fails
	file := os.NewFile(uintptr(fd), "pidfd")
	defer func() { _ = file.Close() }()
	raw, err := file.SyscallConn()
	if err != nil || !p.running() {
		return false
	}
	defer context.AfterFunc(ctx, func() { _ = file.Close() })()
	err = raw.Read(func(fd uintptr) bool {
		for {
			ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return ready > 0
			}
		}
	})
	return err == nil || ctx.Err() != nil
}
