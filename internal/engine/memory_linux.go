package engine

import (
	"math"

	"golang.org/x/sys/unix"
)

// physicalMemory returns the bytes of memory and swap.
func physicalMemory() int {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return math.MaxInt32
	}
	return int((info.Totalram + info.Totalswap) * uint64(info.Unit))
}
