package faulttest

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// Role is what a rank's process does, besides what its environment says.
type Role struct {
	Workload
	Pause   time.Duration // between steps
	Elastic bool          // after a RankError, shrink and go on
	Regrow  bool          // and wait for replacements first
}

// Failure is an error that a rank got.
type Failure struct {
	At   time.Time
	Rank int // that it names, as numbered in the communicator; -1 unless it is a RankError
	Text string
}

// Status is what a rank has done so far. It prints one as each thing happens.
type Status struct {
	Size       int // of its communicator; 0 until it has one
	Steps      int // finished and checked
	Longest    time.Duration
	Reconnects uint64
	Failures   []Failure
	Wrong      bool
	Commands   int // carried out
	Waiting    int
	Usage      Usage
	Pids       []int // sorted; with Regrow, of the ranks that it last finished a step with
}

// Main is the TestMain of a package that starts jobs.
func Main(m *testing.M) { testrank.Main(m, testrank.Roles{"worker": work}) }

var work = testrank.WithParam(func(role Role) error {
	w := worker{Role: role}
	err := w.run()
	if err != nil {
		w.failed(err) // and, like most programs, it exits without closing
	}
	return err
})

type worker struct {
	Role
	status    Status
	comm      atomic.Pointer[weft.Comm]
	stopping  atomic.Bool
	idling    atomic.Bool
	measuring atomic.Bool
	commands  atomic.Int64
}

func (w *worker) report() {
	w.status.Commands = int(w.commands.Load())
	_ = json.NewEncoder(os.Stdout).Encode(w.status) // the reader has gone
}

func (w *worker) failed(err error) {
	f := Failure{At: time.Now(), Rank: -1, Text: err.Error()}
	if e, ok := errors.AsType[*weft.RankError](err); ok {
		f.Rank = e.Rank
	}
	w.status.Failures = append(w.status.Failures, f)
	w.status.Wrong = w.status.Wrong || errors.Is(err, errWrong)
	w.report()
}

func (w *worker) run() error {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	go w.readCommands(cancel)
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	c, err := weft.Join(ctx, cfg)
	if err == nil && w.Regrow {
		return w.runAtSize(ctx, c, cfg.Size)
	}
	var step int64
	for err == nil {
		w.comm.Store(c)
		w.status.Size = c.Size()
		w.report()
		if step, err = w.train(ctx, c, step); err == nil {
			w.status.Reconnects = reconnects(c)
			w.report()
			return c.Close()
		}
		if _, ok := errors.AsType[*weft.RankError](err); ok && w.Elastic {
			w.failed(err)
			c, step, err = shrinkAndResume(ctx, c, step)
		}
	}
	return err
}

// runAtSize trains only with all ranks there. What follows a new communicator depends
// on nothing but its size, so it is the same on members and newcomers.
func (w *worker) runAtSize(ctx context.Context, c *weft.Comm, size int) error {
	var step int64
	for {
		var next *weft.Comm
		var err error
		if c.Size() < size {
			next, err = c.Grow(ctx, size-c.Size())
		} else if step, err = w.resume(ctx, c, step); err == nil {
			return c.Close()
		} else if errors.As(err, new(*weft.RankError)) {
			next, err = c.Shrink(ctx)
		}
		if err != nil {
			return err
		}
		_ = c.Close()
		c = next
	}
}

// resume goes on from the furthest step of any rank.
func (w *worker) resume(ctx context.Context, c *weft.Comm, step int64) (next int64, _ error) {
	steps, pids := []int64{step}, make([]int, c.Size())
	if err := weft.AllReduce(ctx, c, steps, steps, weft.Max); err != nil {
		return step, err
	}
	if err := w.Step(ctx, c, steps[0]); err != nil {
		return step, err
	}
	if err := weft.AllGather(ctx, c, pids, []int{os.Getpid()}); err != nil {
		return step, err
	}
	slices.Sort(pids)
	w.status.Size, w.status.Pids = c.Size(), pids
	w.report()
	return w.train(ctx, c, steps[0]+1)
}

// train runs steps until any rank has been told to stop.
func (w *worker) train(ctx context.Context, c *weft.Comm, step int64) (next int64, _ error) {
	var reported time.Time
	for stop := []int32{0}; stop[0] == 0; step++ {
		time.Sleep(w.Pause)
		began := time.Now()
		if err := w.Step(ctx, c, step); err != nil {
			return step, err
		}
		if w.idling.Load() {
			<-ctx.Done()
		}
		if w.stopping.Load() {
			stop[0] = 1
		}
		if err := weft.AllReduce(ctx, c, stop, stop, weft.Max); err != nil {
			return step, err
		}
		w.status.Steps++
		w.status.Longest = max(w.status.Longest, time.Since(began))
		if time.Since(reported) > 20*time.Millisecond {
			reported = time.Now()
			w.status.Waiting = c.Waiting()
			if w.measuring.Swap(false) {
				w.status.Usage.measure()
			}
			w.report()
		}
	}
	return step, nil
}

func reconnects(c *weft.Comm) (count uint64) {
	for _, peer := range c.Stats().Peers {
		for _, device := range peer.Devices {
			count += device.Reconnects
		}
	}
	return count
}

// Commands to a rank. The last two take a cause after a space.
const (
	stop       = "stop"
	fork       = "fork" // leave a child that holds all its sockets, for a minute at most
	idle       = "idle" // stay alive, and make no more calls
	measure    = "measure"
	abort      = "abort"
	cancelCall = "cancel"
)

func (w *worker) readCommands(cancel context.CancelCauseFunc) {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); w.commands.Add(1) {
		switch command, cause, _ := strings.Cut(lines.Text(), " "); command {
		case stop:
			w.stopping.Store(true)
		case measure:
			w.measuring.Store(true)
		case idle:
			w.idling.Store(true)
		case abort:
			w.comm.Load().Abort(errors.New(cause))
		case cancelCall:
			cancel(errors.New(cause))
		case fork:
			if err := forkWithSockets(); err != nil {
				cancel(err)
			}
		}
	}
	os.Exit(1) // the test has gone
}

func forkWithSockets() error {
	sleep, err := exec.LookPath("sleep")
	if err != nil {
		return err
	}
	const closed = ^uintptr(0)
	files := []uintptr{closed, closed, closed}
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); strings.HasPrefix(target, "socket:") {
			fd, _ := strconv.Atoi(entry.Name())
			if copied, err := syscall.Dup(fd); err == nil { // the original may close meanwhile
				defer syscall.Close(copied)
				files = append(files, uintptr(copied))
			}
		}
	}
	if len(files) == 3 {
		return fmt.Errorf("none of %d descriptors is a socket", len(entries))
	}
	_, err = syscall.ForkExec(sleep, []string{"sleep", "60"}, &syscall.ProcAttr{Files: files})
	return err
}
