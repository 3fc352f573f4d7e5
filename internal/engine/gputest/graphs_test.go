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
)

func replays(r *rank) error {
	next, previous := (r.Rank()+1)%r.Size(), (r.Rank()+r.Size()-1)%r.Size()
	gather := shape{Call: weft.Call{Kind: weft.KindAllGatherV, Type: weft.TypeInt32}, count: middling}
	for _, warmed := range []bool{false, true} {
		if warmed {
			if err := warm(r); err != nil {
				return err
			}
		}
		trial := r.trial(r.layout(sum(short), sum(long), gather, sum(5),
			message(weft.KindRecv, previous, 0, long), message(weft.KindSend, next, 0, long), message(weft.KindSend, previous, 0, 9), message(weft.KindRecv, next, 0, 9)))
		graph, err := r.gpu.Capture(r.stream, trial.enqueue)
		for i := 0; i < 3 && err == nil; i++ {
			err = trial.runOnHost()
			if i == r.Rank() {
				r.gpu.Delay(r.stream, 10*time.Millisecond)
			}
			// The barrier must not pass a replay on the rank whose stream is late.
			r.gpu.Replay(graph, r.stream)
			r.gpu.Replay(graph, r.stream)
			err = cmp.Or(err, r.Barrier(r.ctx), trial.check(trial.result()))
			if i == r.Rank() {
				r.gpu.Delay(r.stream, 10*time.Millisecond)
			}
			// Nor must these messages be matched first.
			r.gpu.Replay(graph, r.stream)
			err = cmp.Or(err, trial.enqueue(), trial.check(trial.result()))
		}
		r.gpu.Destroy(graph)
		if err != nil {
			return fmt.Errorf("warmed %v: %w", warmed, err)
		}
	}
	return nil
}

func TestGraphs(t *testing.T) {
	if testgpu.Real() {
		for _, env := range []string{"WEFT_P2P_DISABLE=0", "WEFT_P2P_DISABLE=1", "WEFT_TRANSPORT=socket"} {
			processes(t, 2, "graphs", env)
		}
		return
	}
	for _, path := range paths {
		t.Run(path.name, func(t *testing.T) {
			testgpu.Use(t)
			job(t, 3, all(func(r *rank) error { return cmp.Or(r.compare(r.layout(sum(1))), r.Barrier(r.ctx)) }, replays, path.took), path.option)
		})
	}
}

func TestARequestEndsOnceCaptured(t *testing.T) {
	testgpu.Use(t)
	job(t, 1, func(r *rank) error {
		ctx, cancel := context.WithTimeout(r.ctx, 10*time.Second)
		defer cancel()
		graph, err := r.gpu.Capture(r.stream, func() error {
			return r.Start(r.ctx, &weft.Call{Kind: weft.KindBarrier, Stream: r.on()}).WaitContext(ctx)
		})
		r.gpu.Destroy(graph)
		return err
	})
}

// The two calls are alike, so no check would notice if one rank swapped them.
func TestAReplayFollowsACallFromBeforeTheFirstCapture(t *testing.T) {
	testgpu.Use(t)
	job(t, 2, func(r *rank) error {
		first, second := r.trial(r.layout(sum(short))), r.onNewStream().trial(r.layout(sum(short)))
		err := cmp.Or(r.compare(r.layout(sum(1))), first.runOnHost(), second.runOnHost())
		release := r.gpu.Stall(first.stream)
		err = cmp.Or(err, first.enqueue())
		graph, failure := r.gpu.Capture(second.stream, second.enqueue)
		defer r.gpu.Destroy(graph)
		time.AfterFunc(time.Duration(r.Rank())*50*time.Millisecond, release)
		r.gpu.Replay(graph, second.stream)
		return cmp.Or(err, failure, first.check(first.result()), second.check(second.result()))
	})
}

// Nothing in a graph orders its branches, and the ranks' run at different speeds.
func TestTheBranchesOfAGraphKeepTheirOrder(t *testing.T) {
	for name, call := range map[string]func(r *rank) shape{
		"collectives": func(*rank) shape { return sum(short) },
		"messages": func(r *rank) shape {
			return message([]weft.Kind{weft.KindSend, weft.KindRecv}[r.Rank()], 1-r.Rank(), 0, short)
		},
	} {
		t.Run(name, func(t *testing.T) {
			fake := fakecuda.Install(t, fakecuda.Options{})
			job(t, 2, func(r *rank) (err error) {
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
	fakecuda.Install(t, fakecuda.Options{Queue: 2})
	job(t, 1, func(r *rank) error {
		graph, err := r.gpu.Capture(r.stream, r.enqueueBarrier)
		defer r.gpu.Destroy(graph)
		r.gpu.Delay(r.stream, 100*time.Millisecond)
		r.gpu.Replay(graph, r.stream)
		closed := make(chan error)
		time.AfterFunc(50*time.Millisecond, func() { closed <- r.Close() })
		_ = r.enqueueBarrier() // it may come too late
		return cmp.Or(err, <-closed, r.gpu.Synchronize(r.stream), wantError[error](r.Err(), weft.ErrClosed.Error()))
	})
	freeRetired(t)
}

// As without graphs, a receive that gives up harms nothing.
func TestAReceiveGivesUpBehindAReplay(t *testing.T) {
	testgpu.Use(t)
	job(t, 1, func(r *rank) error {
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
