package netns

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

func newNamespaces() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:   unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		Unshareflags: unix.CLONE_NEWNS, // with which Go also makes the mounts private
	}
}

// startIn starts cmd in the PID namespace of a process.
func startIn(pid string, cmd *exec.Cmd) error {
	runtime.LockOSThread()
	if err := forkInto(pid); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	err := cmd.Start()
	if stuck := forkInto("self"); stuck != nil {
		return errors.Join(err, stuck) // the thread stays locked, and ends with its goroutine
	}
	runtime.UnlockOSThread()
	return err
}

// forkInto puts this thread's future children in the PID namespace of a process.
func forkInto(pid string) error {
	namespace, err := os.Open("/proc/" + pid + "/ns/pid")
	if err != nil {
		return err
	}
	defer namespace.Close()
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWPID); err != nil {
		return fmt.Errorf("entering %s: %w", namespace.Name(), err)
	}
	return nil
}
