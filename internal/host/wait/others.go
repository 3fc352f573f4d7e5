package wait

import (
	"bytes"
	"regexp"
	"runtime"
	"syscall"
	"time"
)

// Usage is the processor time that this process had used at a moment.
type Usage struct{ At, CPU time.Duration }

var processStart = time.Now()

// Used returns the usage so far.
func Used() Usage {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only on wrong arguments
	return Usage{time.Since(processStart), time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
}

var (
	atWork = regexp.MustCompile(`^goroutine \d+ [^\[]*\[(running|runnable|preempted|sleep)`)
	ours   = regexp.MustCompile(`\ncreated by github.com/weftccl/weft/(transport|internal/(control|engine|host|base))|engine/exec\.\(\*(mailbox\)\.serve|Messages\)\.keepWatch)|weft/(transport|internal/control)\S*\(`)
)

// OthersAtWork reports whether the program shows signs of going on without the calls
// that are waiting: it has computed since then, or one of its own goroutines is running
// or in time.Sleep. It stops the world for a moment.
func OthersAtWork(since Usage) bool {
	if now := Used(); now.CPU-since.CPU > (now.At-since.At)/4 {
		return true
	}
	stacks := make([]byte, 4<<20)
	n := runtime.Stack(stacks, true)
	for _, stack := range bytes.Split(stacks[:n], []byte("\n\n"))[1:] { // the first is this one's
		if atWork.Match(stack) && !ours.Match(stack) {
			return true
		}
	}
	return n == len(stacks)
}
