package hostshm

import (
	"strings"
	"unsafe"
)

// Uncleared returns n bytes of the Go heap that may hold anything. make would clear
// memory that has been used before, and those pages count against a cgroup's limit.
func Uncleared(n int) []byte {
	var b strings.Builder // the one exported way
	b.Grow(n)
	b.WriteByte(0)
	return unsafe.Slice(unsafe.StringData(b.String()), n)
}
