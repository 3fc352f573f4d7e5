package engine

import (
	"math"

	"golang.org/x/sys/unix"
)

// physicalMemory returns the bytes of memory.
func physicalMemory() int {
	bytes, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return math.MaxInt32
	}
	return int(bytes)
}
