package faulttest

import (
	"bytes"
	"os"
	"runtime"
)

// Usage is what a process holds.
type Usage struct {
	Heap                    int // live bytes
	Descriptors, Goroutines int
	Mapped                  int // shared segments
	Asked                   int // how often it has been measured
}

func (u *Usage) measure() {
	runtime.GC()
	runtime.GC() // pools last for two
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, _ := os.ReadDir("/dev/fd")
	mappings, _ := os.ReadFile("/proc/self/maps")
	*u = Usage{int(memory.HeapAlloc), len(descriptors), runtime.NumGoroutine(), bytes.Count(mappings, []byte("/memfd:")), u.Asked + 1}
}

// Usage measures a rank that is running steps, once it has made its connections.
func (j *Job) Usage(r *Rank) Usage {
	j.tb.Helper()
	j.Advance([]*Rank{r}, 300)
	asked := r.Status().Usage.Asked
	r.Tell(measure)
	j.Await([]*Rank{r}, "measuring itself", func(r *Rank) bool { return r.Status().Usage.Asked > asked })
	return r.Status().Usage
}
