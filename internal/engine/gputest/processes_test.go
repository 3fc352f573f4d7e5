//go:build linux

package gputest

import (
	"cmp"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testgpu"
)

// A process takes a second to open a real GPU, so a few jobs do everything.
func TestBetweenProcesses(t *testing.T) {
	for name, job := range map[string]struct {
		ranks int
		env   []string
	}{
		"peer":    {3, []string{"GPU_PATHS=staged peer"}},
		"pinned":  {2, []string{"GPU_PATHS=staged pinned", "NCCL_P2P_DISABLE=1", "WEFT_REPRODUCIBLE=1"}},
		"sockets": {2, []string{"GPU_PATHS=staged", "WEFT_TRANSPORT=socket", "WEFT_REPRODUCIBLE=1"}},
	} {
		t.Run(name, func(t *testing.T) {
			skipIfShort(t, name != "peer")
			testgpu.Use(t)
			processes(t, job.ranks, "everything", job.env...)
		})
	}
}

// everything learns from its environment which paths to expect.
func everything(r *rank) error {
	bodies := []body{warm, returnsOnceEnqueued, onSeveralStreams, collectives(short), exchange(0, 1<<18+1)}
	if testgpu.Real() { // on the stand-in, other tests have these
		bodies = append(bodies, collectives(0, 1, long, middling, 17<<20+1), batches, messages, oneForwardOneBackward, aligned)
	}
	if testgpu.Real() && os.Getenv("WEFT_REPRODUCIBLE") != "" {
		bodies = append(bodies, scaled(long, middling, short))
	}
	bodies = append(bodies, took(strings.Fields(os.Getenv("GPU_PATHS"))...), mixed(1), one(sum(long)), exchange(short), mixed(-1))
	return all(append(bodies, replays)...)(r) // last, since a capture changes how later calls wait
}

// returnsOnceEnqueued has every rank's calls return while no stream can move.
func returnsOnceEnqueued(r *rank) error {
	other, err := r.Split(r.ctx, 0, 0)
	if err != nil {
		return err
	}
	defer other.Close()
	next, previous := r.neighbours()
	trial := r.trial(r.layout(sum(long), sum(short), message(weft.KindSend, next, 0, middling), message(weft.KindRecv, previous, 0, middling)))
	err = trial.runOnHost()
	release := r.gpu.Stall(r.stream)
	err = cmp.Or(err, trial.enqueue(), other.Barrier(r.ctx))
	release()
	return cmp.Or(err, trial.check(trial.result()))
}

// onSeveralStreams has calls run in the order in which they were made, whichever stream gets there first.
func onSeveralStreams(r *rank) (err error) {
	var trials []*trial
	for _, count := range []int{short, short, long, middling, middling} {
		own := r.onNewStream()
		trials = append(trials, own.trial(own.layout(sum(count))))
		err = cmp.Or(err, trials[len(trials)-1].runOnHost())
	}
	for i, trial := range trials {
		if i%2 == r.Rank() {
			r.gpu.Delay(trial.stream, 5*time.Millisecond)
		}
		err = cmp.Or(err, trial.enqueue())
	}
	onHost := []int32{1}
	err = cmp.Or(err, weft.AllReduce(r.ctx, r.Comm, onHost, onHost, weft.Sum))
	for _, trial := range trials {
		err = cmp.Or(err, trial.check(trial.result()))
	}
	return err
}

// aligned passes messages whose addresses suit each width of a kernel's copy. Others' are aligned to their elements.
func aligned(r *rank) (err error) {
	next, previous := r.neighbours()
	for _, elem := range []weft.Type{weft.TypeComplex128, weft.TypeUint8} {
		send, receive := message(weft.KindSend, next, 0, middling), message(weft.KindRecv, previous, 0, middling)
		send.Type, receive.Type = elem, elem
		err = cmp.Or(err, r.compare(r.layout(send, receive)))
	}
	return err
}
