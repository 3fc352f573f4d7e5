//go:build !linux

package netns

import (
	"errors"
	"os/exec"
	"syscall"
)

func newNamespaces() *syscall.SysProcAttr { return nil }

func startIn(string, *exec.Cmd) error { return errors.ErrUnsupported }
