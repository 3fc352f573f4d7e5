package place

import (
	"os"

	"golang.org/x/sys/unix"
)

// affinity asks about the main thread: goroutines wander between threads, and
// a runtime may have pinned some of those for its own ends.
func affinity() []int {
	var set unix.CPUSet
	if unix.SchedGetaffinity(os.Getpid(), &set) != nil {
		return nil
	}
	cpus := make([]int, 0, set.Count())
	for cpu := 0; len(cpus) < cap(cpus); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
