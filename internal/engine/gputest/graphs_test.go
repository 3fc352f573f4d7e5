//go:build linux

package gputest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
	"github.com/weftccl/weft/internal/testing/testjob"
)

// graphJob is job for ranks that capture. The driver destroys a graph in its own time, so Close may leave the memory.
func graphJob(t *testing.T, n int, run body, options ...testjob.Option) {
	t.Helper()
	job(t, n, run, options...)
	freeRetired(t)
}

func replays(r *rank) error {
	const unbuffered = 1<<18 + 1 // a message that waits for its receiver
	next, previous := r.neighbours()
	gather := shape{Call: weft.Call{Kind: weft.KindAllGatherV, Type: weft.TypeInt32}, count: middling}
	trial := r.trial(r.layout(sum(short), shape{sum(0).Call, long, true}, gather, sum(5),
		message(weft.KindRecv, previous, 0, unbuffered), message(weft.KindSend, next, 0, unbuffered), message(weft.KindSend, previous, 0, 9), message(weft.KindRecv, next, 0, 9)))
	graph, err := r.gpu.Capture(r.stream, trial.enqueue)
	defer r.gpu.Destroy(graph)
	// Neither a call on the host nor a message may pass a replay on the rank whose stream is late.
	for late, then := range []func() error{func() error { return r.Barrier(r.ctx) }, trial.enqueue} {
		if err = cmp.Or(err, trial.runOnHost()); err != nil {
			return err
		}
		if late == r.Rank() {
			r.gpu.Delay(r.stream, 20*time.Millisecond)
		}
		for range 2 - late {
			r.gpu.Replay(graph, r.stream)
		}
		err = cmp.Or(then(), trial.check(trial.result()))
	}
	return err
}

// The first graph is captured before the ranks have connected. TestBetweenProcesses has the other paths.
func TestGraphs(t *testing.T) {
	for _, path := range []int{0, 3} {
		t.Run(paths[path].name, func(t *testing.T) {
			skipIfShort(t, path != 0)
			standIn(t, fakecuda.Options{})
			graphJob(t, 3, all(one(sum(1)), replays, warm, replays, paths[path].took), paths[path].option)
		})
	}
}

// One rank's graph stages a call that the other's GPU would run.
func TestAGraphThatOnlyOneRankCapturedIsAMismatch(t *testing.T) {
	standIn(t, fakecuda.Options{})
	graphJob(t, 2, func(r *rank) error {
		trial := r.trial(r.layout(sum(long)))
		if r.Rank() == 0 {
			graph, err := r.gpu.Capture(r.stream, trial.enqueue)
			defer r.gpu.Destroy(graph)
			r.gpu.Replay(graph, r.stream)
			failure, wrong := trial.spoiled()
			return cmp.Or(err, wrong, wantError[*weft.MismatchError](failure, "captured before"))
		}
		return wantError[*weft.MismatchError](trial.enqueue(), "captured before")
	})
}

func TestTooManyCapturedCalls(t *testing.T) {
	skipIfShort(t, true)
	standIn(t, fakecuda.Options{})
	graphJob(t, 1, func(r *rank) error {
		graph, err := r.gpu.Capture(r.stream, func() (err error) {
			for i := 0; i <= 1<<14 && err == nil; i++ {
				err = r.enqueueBarrier()
			}
			return err
		})
		r.gpu.Destroy(graph)
		r.Abort(nil)
		return wantError[error](err, "16,384 calls")
	})
}

func TestARequestEndsOnceCaptured(t *testing.T) {
	testgpu.Use(t)
	graphJob(t, 1, func(r *rank) error {
		ctx, cancel := context.WithTimeout(r.ctx, 10*time.Second)
		defer cancel()
		graph, err := r.gpu.Capture(r.stream, func() error {
			return r.Start(r.ctx, &weft.Call{Kind: weft.KindBarrier, Stream: r.on()}).WaitContext(ctx)
		})
		r.gpu.Destroy(graph)
		return err
	})
}

// alike gives calls of which no check would notice if one rank swapped two.
var alike = map[string]func(r *rank) shape{
	"collectives": func(*rank) shape { return sum(short) },
	"messages": func(r *rank) shape {
		return message([]weft.Kind{weft.KindSend, weft.KindRecv}[r.Rank()], 1-r.Rank(), 0, short)
	},
}

// On rank 1, the stream of the earlier call is late.
func TestAReplayKeepsItsPlaceAmongOtherStreams(t *testing.T) {
	for name, call := range alike {
		t.Run(name, func(t *testing.T) {
			standIn(t, fakecuda.Options{})
			graphJob(t, 2, func(r *rank) error {
				eager, captured := r.trial(r.layout(call(r))), r.onNewStream().trial(r.layout(call(r)))
				inOrder := func(late *trial, first, second func() error) error {
					err := cmp.Or(eager.runOnHost(), captured.runOnHost())
					r.gpu.Delay(late.stream, time.Duration(r.Rank())*50*time.Millisecond)
					err = cmp.Or(err, first())
					if r.Rank() == 0 {
						err = cmp.Or(err, r.gpu.Synchronize(late.stream))
					}
					return cmp.Or(err, second(), eager.check(eager.result()), captured.check(captured.result()))
				}
				var graph testgpu.Graph
				defer func() { r.gpu.Destroy(graph) }()
				replay := func() error {
					r.gpu.Replay(graph, captured.stream)
					return nil
				}
				captureAndReplay := func() (err error) {
					graph, err = r.gpu.Capture(captured.stream, captured.enqueue)
					return cmp.Or(err, replay())
				}
				return cmp.Or(r.compare(eager.layout), inOrder(eager, eager.enqueue, captureAndReplay),
					inOrder(eager, eager.enqueue, replay), inOrder(captured, replay, eager.enqueue))
			})
		})
	}
}

// Nothing in a graph orders its branches, and the ranks' run at different speeds.
func TestTheBranchesOfAGraphKeepTheirOrder(t *testing.T) {
	for name, call := range alike {
		t.Run(name, func(t *testing.T) {
			fake := standIn(t, fakecuda.Options{})
			graphJob(t, 2, func(r *rank) (err error) {
				var branches [3]*trial
				var graphs [len(branches)]testgpu.Graph
				for i := range branches {
					branches[i] = r.onNewStream().trial(r.layout(call(r)))
					err = cmp.Or(err, fake.BeginBranch(branches[i].stream, branches[0].stream), branches[i].enqueue())
				}
				for i, branch := range branches {
					graph, failure := fake.EndCapture(branch.stream)
					graphs[i], err = testgpu.Graph(graph), cmp.Or(err, failure)
					defer r.gpu.Destroy(graphs[i])
				}
				for late := 0; late < len(branches) && err == nil; late++ {
					for _, branch := range branches {
						err = cmp.Or(err, branch.runOnHost())
					}
					r.gpu.Delay(branches[(late+r.Rank())%len(branches)].stream, 20*time.Millisecond)
					for i, branch := range branches {
						r.gpu.Replay(graphs[i], branch.stream)
					}
					for _, branch := range branches {
						err = cmp.Or(err, branch.check(branch.result()))
					}
				}
				return err
			})
		})
	}
}

// The caller waits for room on a stream, which waits at a replay that nobody will run.
func TestCloseReleasesACallerBehindAReplay(t *testing.T) {
	standIn(t, fakecuda.Options{Queue: 2})
	graphJob(t, 1, func(r *rank) error {
		graph, err := r.gpu.Capture(r.stream, r.enqueueBarrier)
		defer r.gpu.Destroy(graph)
		r.gpu.Delay(r.stream, 100*time.Millisecond)
		r.gpu.Replay(graph, r.stream)
		closed := make(chan error)
		time.AfterFunc(50*time.Millisecond, func() { closed <- r.Close() })
		_ = r.enqueueBarrier() // it may come too late
		return cmp.Or(err, <-closed, r.gpu.Synchronize(r.stream), wantError[error](r.Err(), weft.ErrClosed.Error()))
	})
}

// As without graphs, a receive that gives up harms nothing.
func TestAReceiveGivesUpBehindAReplay(t *testing.T) {
	testgpu.Use(t)
	graphJob(t, 1, func(r *rank) error {
		trial := r.trial(r.layout(message(weft.KindSend, 0, 0, 9), message(weft.KindRecv, 0, 0, 9)))
		graph, err := r.gpu.Capture(r.stream, trial.enqueue)
		defer r.gpu.Destroy(graph)
		err = cmp.Or(err, trial.runOnHost())
		release := r.gpu.Stall(r.stream)
		r.gpu.Replay(graph, r.stream)
		ctx, cancel := context.WithTimeout(r.ctx, 10*time.Millisecond)
		defer cancel()
		if gaveUp := weft.Recv(ctx, r.Comm, make([]byte, 1), 0); !errors.Is(gaveUp, context.DeadlineExceeded) {
			err = fmt.Errorf("the receive ended with %w", gaveUp)
		}
		release()
		return cmp.Or(err, trial.check(trial.result()))
	})
}
