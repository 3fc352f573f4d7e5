//go:build !linux

package spawn

import "syscall"

// ProcAttr gives a child its own process group, so that a signal reaches its
// descendants and reaches them once.
func ProcAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true}
}
