//go:build linux

package gputest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// spoiled checks that a trial's stream goes on, with the error set and NaN at the end of the output.
func (t *trial) spoiled() (failure error, _ error) {
	if !t.gpu.Idle(t.stream, time.Minute) {
		return nil, errors.New("the stream was not released")
	}
	got, failure := t.result()
	dst := t.layout(&arena{memory: got})[0].Dst
	if failure == nil || !bytes.HasSuffix(dst, bytes.Repeat([]byte{0xFF}, 64)) {
		return nil, fmt.Errorf("the error is %q, and the output ends in %x", fmt.Sprint(failure), dst[len(dst)-8:])
	}
	return failure, nil
}

// In each fault, rank 0 has a call open that rank 1 never joins.
var faults = []struct {
	name    string
	zero    func(r *rank)
	one     func(r *rank, s shape) error
	want    func(error) error
	timeout time.Duration
}{
	{
		name: "abort here", zero: func(r *rank) { r.Abort(errors.New("out of patience")) },
		want: func(err error) error { return wantError[*weft.RankError](err, "out of patience") },
	},
	{
		name: "abort there", one: func(r *rank, _ shape) error { r.Abort(errors.New("out of data")); return nil },
		want: func(err error) error { return wantError[*weft.RankError](err, "rank 1") },
	},
	{
		name: "close", zero: func(r *rank) { _ = r.Close() },
		want: func(err error) error { return wantError[error](err, weft.ErrClosed.Error()) },
	},
	{
		name: "timeout", timeout: 300 * time.Millisecond,
		want: func(err error) error { return wantError[*weft.RankError](err, "rank 1") },
	},
	{
		name: "mismatch",
		one: func(r *rank, s shape) error {
			s.Type, s.Root = weft.TypeFloat32, 0
			if s.Kind == weft.KindRecv {
				s.Kind = weft.KindSend
			}
			t := r.trial(r.layout(s))
			_ = t.enqueue() // it may have heard already
			return r.gpu.Synchronize(r.stream)
		},
		want: func(err error) error { return wantError[*weft.MismatchError](err, "float32") },
	},
}

func TestAFaultReleasesTheStream(t *testing.T) {
	const every = "abort here, abort there, close, timeout, mismatch"
	for _, call := range []struct {
		name   string
		option testjob.Option
		shape  shape
		graph  bool
		copies bool // with a copy engine, whose queue two ranks of one process would share
		faults string
	}{
		{"short", reproducible, sum(short), false, true, every},
		{"peer", reproducible, sum(long), false, false, every},
		{"pinned", noPeers, sum(long), false, true, "abort there"},
		{"sockets", sockets, sum(long), false, true, "abort there, mismatch"},
		{"receive", reproducible, message(weft.KindRecv, 1, 0, long), false, false, every},
		{"replayed", reproducible, sum(long), true, false, "abort there, close"},
		{"replayed receive", reproducible, message(weft.KindRecv, 1, 0, short), true, false, "abort there, close, timeout"},
	} {
		for _, fault := range faults {
			if !strings.Contains(call.faults, fault.name) {
				continue
			}
			t.Run(call.name+"/"+fault.name, func(t *testing.T) {
				skipIfShort(t, fault.name != "abort there")
				if call.copies {
					standIn(t, fakecuda.Options{})
				} else {
					testgpu.Use(t)
				}
				setUp := exchange(1)
				if call.shape.Kind != weft.KindRecv {
					setUp = one(call.shape)
				}
				s := call.shape
				enqueued, checked := make(chan struct{}), make(chan struct{})
				s.Timeout = fault.timeout
				job(t, 2, all(setUp, together(), func(r *rank) (err error) {
					if r.Rank() == 1 {
						<-enqueued
						if fault.one != nil {
							err = fault.one(r, s)
						}
						<-checked
						r.Abort(nil)
						return err
					}
					defer close(checked)
					trial := r.trial(r.layout(s))
					again := trial.enqueue
					if call.graph {
						graph, err := r.gpu.Capture(r.stream, trial.enqueue)
						defer r.gpu.Destroy(graph)
						again = func() error {
							r.gpu.Replay(graph, r.stream)
							return err
						}
					}
					err = cmp.Or(again(), again())
					close(enqueued)
					if fault.zero != nil {
						fault.zero(r)
					}
					failure, wrong := trial.spoiled()
					if err = cmp.Or(err, wrong); err != nil {
						return err
					}
					if later := again(); call.graph {
						_, err = trial.spoiled()
					} else if later == nil {
						err = errors.New("a later call was enqueued")
					}
					return cmp.Or(err, fault.want(failure))
				}), call.option)
				freeRetired(t)
			})
		}
	}
}

func TestCancellingAStartedCall(t *testing.T) {
	for _, kind := range []weft.Kind{weft.KindAllReduce, weft.KindRecv} {
		t.Run(kind.String(), func(t *testing.T) {
			standIn(t, fakecuda.Options{})
			cancelled := make(chan struct{})
			job(t, 2, all(one(sum(1)), exchange(1), together(), func(r *rank) error {
				if r.Rank() == 1 {
					<-cancelled
					return wantError[*weft.RankError](r.Barrier(r.ctx), "rank 0")
				}
				defer close(cancelled)
				ctx, cancel := context.WithCancel(r.ctx)
				buf := weft.DeviceBuffer(r.gpu.Alloc(64), 64, weft.TypeUint8)
				open := r.Start(ctx, &weft.Call{Kind: kind, Type: weft.TypeUint8, Root: 1, Dst: buf, Src: buf, Stream: r.on()})
				cancel()
				if err := open.Wait(); !errors.Is(err, context.Canceled) || !errors.Is(r.Err(), context.Canceled) || !r.gpu.Idle(r.stream, time.Minute) {
					return fmt.Errorf("the call ended with %w, and Err is %w", err, r.Err())
				}
				return nil
			}))
		})
	}
}

func TestAnEndedContextBreaksTheCommunicator(t *testing.T) {
	testgpu.Use(t)
	job(t, 1, func(r *rank) error {
		ctx, cancel := context.WithCancel(r.ctx)
		cancel()
		return cmp.Or(wantError[error](r.Do(ctx, &weft.Call{Kind: weft.KindBarrier, Stream: r.on()}), "canceled"), wantError[error](r.Barrier(r.ctx), "canceled"))
	})
}

func TestAStreamThatIsStuckIsNamed(t *testing.T) {
	testgpu.Use(t)
	job(t, 1, all(one(sum(1)), func(r *rank) error {
		defer r.gpu.Stall(r.stream)()
		barrier := weft.Call{Kind: weft.KindBarrier, Stream: r.on(), Timeout: 50 * time.Millisecond}
		err := r.Start(r.ctx, &barrier).Wait()
		return wantError[error](err, "the CUDA stream of Barrier made no progress")
	}))
}

// A stream that is released runs on through its queued calls, and their copies land in what its peers are reading.
func TestAReleasedStreamSpoilsItsPeersCalls(t *testing.T) {
	skipIfShort(t, true)
	standIn(t, fakecuda.Options{})
	const calls = 3
	for delay := time.Duration(0); delay < 20*time.Millisecond && !t.Failed(); delay += 2 * time.Millisecond {
		ready := together()
		job(t, 2, all(one(sum(long)), took("pinned"), func(r *rank) error {
			trial := r.trial(r.layout(sum(long)))
			if err := cmp.Or(trial.runOnHost(), ready(r)); err != nil {
				return err
			}
			if r.Rank() == 1 {
				for range calls {
					_ = trial.enqueue() // rank 0 checks the results
				}
				time.Sleep(delay)
				r.Abort(errors.New("out of patience"))
				return r.gpu.Synchronize(r.stream)
			}
			for range calls {
				err := trial.enqueue()
				if got, failure := trial.result(); err != nil || failure != nil {
					return wantError[*weft.RankError](r.Err(), "rank 1")
				} else if err := trial.check(got, nil); err != nil {
					return err
				}
			}
			return nil
		}), noPeers)
	}
}

// oneIsKilled has rank 1 die while its stream is in the middle of a run of calls.
func oneIsKilled(r *rank) error {
	trial := r.trial(r.layout(sum(2 * long)))
	if err := cmp.Or(trial.runOnHost(), trial.enqueue(), trial.check(trial.result())); err != nil {
		return err
	}
	if r.Rank() == 1 {
		time.AfterFunc(50*time.Millisecond, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) })
	}
	for {
		err := trial.enqueue()
		got, failure := trial.result()
		if err == nil && failure == nil {
			if err := trial.check(got, nil); err != nil {
				return err
			}
			continue
		}
		if err == nil {
			if _, err := trial.spoiled(); err != nil {
				return err
			}
		}
		if err := wantError[*weft.RankError](r.Err(), "rank 1"); err != nil {
			return err
		}
		rest, err := r.Shrink(r.ctx)
		if err != nil {
			return err
		}
		defer rest.Close()
		_ = r.Close() // it is broken
		r.Comm = rest
		if err := r.compare(r.layout(sum(long))); err != nil {
			return err
		}
		fmt.Println("survived")
		return nil
	}
}

func TestAKillInTheMiddleOfACall(t *testing.T) {
	for _, env := range []string{"WEFT_P2P_DISABLE=0", "WEFT_P2P_DISABLE=1", "WEFT_TRANSPORT=socket"} {
		t.Run(env, func(t *testing.T) {
			skipIfShort(t, env != "WEFT_P2P_DISABLE=0")
			testgpu.Use(t)
			if stdout, stderr, _ := testrank.Spawn(t, 3, "killed", env); strings.Count(stdout, "survived") != 2 {
				t.Errorf("two ranks should survive:\n%s%s", stdout, stderr)
			}
		})
	}
}
