//go:build !linux

package mesh

import "context"

func (process) waitOnDescriptor(context.Context) bool { return false }
