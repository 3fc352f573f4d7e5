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

	inSystem = regexp.MustCompile(`^goroutine \d+ [^\[]*\[(syscall|IO wait)`)
	standing = regexp.MustCompile(`weftccl/weft/(transport|internal/(control|engine|host|base))|signal\.signal_recv\(|\(\*FD\)\.Accept\(`)

	// These wait in the control plane, where the search does not follow them.
	regrouping = regexp.MustCompile(`\ngithub.com/weftccl/weft\.(Join|JoinRunning|\(\*Comm\)\.(Split|Shrink|Grow|Close))\(`)
)

// OthersAtWork reports whether the program shows signs of going on without the calls
// that are waiting: it has computed since then, or one of its own goroutines is busy.
// It stops the world for a moment.
func OthersAtWork(since Usage) bool {
	if now := Used(); now.CPU-since.CPU > (now.At-since.At)/4 {
		return true
	}
	stacks := make([]byte, 4<<20)
	n := runtime.Stack(stacks, true)
	for _, stack := range bytes.Split(stacks[:n], []byte("\n\n"))[1:] { // the first is this one's
		if busy(stack) {
			return true
		}
	}
	return n == len(stacks)
}

// busy reports whether a goroutine is the program's, and may go on by itself.
func busy(stack []byte) bool {
	return atWork.Match(stack) && !ours.Match(stack) || inSystem.Match(stack) && !standing.Match(stack) || regrouping.Match(stack)
}
