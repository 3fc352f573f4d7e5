package spawn

import "syscall"

// ProcAttr gives a child its own process group, so that a signal reaches its
// descendants and reaches them once, and ends the child if this process dies.
func ProcAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
