package wait

import (
	"runtime"
	"slices"
	"strings"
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

// Parts of a goroutine's stack trace. A regular expression would be so slow on many
// goroutines as to pass for the program's own work.
const module = "github.com/weftccl/weft"

var (
	atWork   = []string{"[running", "[runnable", "[preempted", "[sleep"}
	inSystem = []string{"[syscall", "[IO wait"}

	ours = []string{
		module + "/transport", module + "/internal/control", "exec.(*mailbox).", "exec.(*Messages).keepWatch",
		"created by " + module + "/internal/engine", "created by " + module + "/internal/host", "created by " + module + "/internal/base",
	}
	standing = []string{
		module + "/transport", module + "/internal/control", module + "/internal/engine", module + "/internal/host", module + "/internal/base",
		"signal.signal_recv(", "(*FD).Accept(",
	}

	// These wait in the control plane, where the search does not follow them.
	regrouping = []string{
		module + ".Join(", module + ".JoinRunning(",
		module + ".(*Comm).Split(", module + ".(*Comm).Shrink(", module + ".(*Comm).Grow(", module + ".(*Comm).Close(",
	}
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
	others := strings.Split(string(stacks[:n]), "\n\n")[1:] // the first is this one's
	return n == len(stacks) || slices.ContainsFunc(others, busy)
}

// busy reports whether a goroutine is the program's, and may go on by itself.
func busy(stack string) bool {
	state, _, _ := strings.Cut(stack, "\n")
	return hasAny(state, atWork) && !hasAny(stack, ours) || hasAny(state, inSystem) && !hasAny(stack, standing) || hasAny(stack, regrouping)
}

func hasAny(text string, parts []string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}
