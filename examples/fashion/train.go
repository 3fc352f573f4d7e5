package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/examples/bucket"
)

const (
	learningRate = 0.05
	momentum     = 0.9
	reportEvery  = 50 // steps
	lookEvery    = 10 // steps between looks for newcomers
)

// trainer is one rank. The ranks split every batch between them, so the
// training is the same however many there are.
type trainer struct {
	options
	c           *weft.Comm
	train, test dataset

	model     model
	velocity  []float32
	gradients *bucket.Gradients
	step      int // the steps done

	fullSize int  // that the job began with
	lostRank bool // it has lost a rank, and not yet waited for another

	beforeStep func(step int)
}

func newTrainer(o options, c *weft.Comm, fullSize int, train, test dataset) *trainer {
	t := &trainer{options: o, c: c, fullSize: fullSize, train: train, test: test, beforeStep: func(int) {}}
	var lengths []int
	t.model, lengths = newModel(rand.New(rand.NewPCG(1, 0)), pixels, 128, 128, 64, classes)
	t.velocity = make([]float32, len(t.model.parameters))
	t.gradients = bucket.New(lengths, o.bucketKiB<<10)
	return t
}

// run trains to the end, with whichever ranks it has. Every new communicator starts at
// resume, on members and newcomers alike.
func (t *trainer) run(ctx context.Context) error {
	for {
		err := t.resume(ctx)
		if errors.Is(err, errNewRanks) {
			continue
		}
		if lost, ok := errors.AsType[*weft.RankError](err); !ok || lost.Rank == t.c.Rank() {
			return err
		}
		survivors, shrinkErr := t.c.Shrink(ctx)
		if shrinkErr != nil {
			return errors.Join(err, shrinkErr)
		}
		broken := t.c
		t.c = survivors
		_ = broken.Close() // it has already failed
		if survivors.Size() == broken.Size() {
			return err // nobody died, so it would fail again
		}
		t.lostRank = true
		t.report("%v\ncarrying on with %d ranks", err, t.c.Size())
	}
}

func (t *trainer) resume(ctx context.Context) error {
	if err := t.agree(ctx); err != nil {
		return err
	}
	perEpoch := len(t.train.labels) / t.batch
	steps := t.epochs * perEpoch
	start, first := time.Now(), t.step
	var order []int
	for t.step < steps {
		if t.step == first || t.step%lookEvery == 0 {
			if err := t.admit(ctx); err != nil {
				return err
			}
		}
		t.beforeStep(t.step)
		if order == nil || t.step%perEpoch == 0 {
			order = rand.New(rand.NewPCG(2, uint64(t.step/perEpoch))).Perm(len(t.train.labels))
		}
		inputs, labels := t.train.batch(t.share(order[t.step%perEpoch*t.batch:][:t.batch]))
		loss := t.model.backward(ctx, t.c, t.gradients, t.model.forward(inputs), labels, t.batch)
		if err := t.gradients.Wait(); err != nil {
			return err // the weights are as they were before this step
		}
		t.update(learningRate * float32(steps-t.step) / float32(steps))
		t.step++
		if t.step%reportEvery == 0 || t.step == steps {
			t.report("step %4d/%d  loss %.3f  %.0f images/s", t.step, steps, loss, float64((t.step-first)*t.batch)/time.Since(start).Seconds())
		}
	}
	return t.evaluate(ctx)
}

var errNewRanks = errors.New("the ranks have changed")

// admit lets newcomers in, and then returns errNewRanks. Rank 0 decides how many, since
// the ranks hear of them at different times.
func (t *trainer) admit(ctx context.Context) error {
	count := []int{t.c.Waiting()}
	if t.lostRank && t.wait > 0 {
		count[0] = max(count[0], t.fullSize-t.c.Size())
	}
	if err := weft.Broadcast(ctx, t.c, count, 0); err != nil || count[0] == 0 {
		return err
	}
	t.lostRank = false
	waiting, cancel := context.WithTimeout(ctx, max(t.wait, time.Second))
	defer cancel()
	next, err := t.c.Grow(waiting, count[0])
	if errors.Is(err, context.DeadlineExceeded) {
		return nil // nobody came, and the communicator is as it was
	}
	if err != nil {
		return err
	}
	old := t.c
	t.c = next
	_ = old.Close() // the next calls show any fault
	t.report("training with %d ranks from step %d", t.c.Size(), t.step)
	return errNewRanks
}

// share returns this rank's part of some examples.
func (t *trainer) share(examples []int) []int {
	rank, size := t.c.Rank(), t.c.Size()
	return examples[len(examples)*rank/size : len(examples)*(rank+1)/size]
}

// update gives every rank the same bits, since an allreduce does. The conversions
// stop Go from fusing the arithmetic on some processors and not on others.
func (t *trainer) update(rate float32) {
	for i, gradient := range t.gradients.All() {
		t.velocity[i] = float32(momentum*t.velocity[i]) + gradient
		t.model.parameters[i] -= float32(rate * t.velocity[i])
	}
}

// agree copies the state of the rank that is furthest on to all. When a rank
// dies, the last allreduce may have succeeded on some survivors and not on others.
// A newcomer is at step 0.
func (t *trainer) agree(ctx context.Context) error {
	steps := make([]int, t.c.Size())
	if err := weft.AllGather(ctx, t.c, steps, []int{t.step}); err != nil {
		return err
	}
	// It goes through a copy, in case another rank dies halfway.
	state, furthest := slices.Concat(t.model.parameters, t.velocity), slices.Max(steps)
	if err := weft.Broadcast(ctx, t.c, state, slices.Index(steps, furthest)); err != nil {
		return err
	}
	copy(t.velocity, state[copy(t.model.parameters, state):])
	t.step = furthest
	return nil
}

// evaluate scores the test set, and checks that the ranks' weights are identical.
func (t *trainer) evaluate(ctx context.Context) error {
	all := make([]int, len(t.test.labels))
	for i := range all {
		all[i] = i
	}
	correct := []int{t.model.correct(t.test.batch(t.share(all)))}
	if err := weft.AllReduce(ctx, t.c, correct, correct, weft.Sum); err != nil {
		return err
	}
	hash := sha256.New()
	if err := binary.Write(hash, binary.LittleEndian, t.model.parameters); err != nil {
		return err
	}
	digests := make([]uint64, t.c.Size())
	if err := weft.AllGather(ctx, t.c, digests, []uint64{binary.BigEndian.Uint64(hash.Sum(nil))}); err != nil {
		return err
	}
	if slices.Min(digests) != slices.Max(digests) {
		return fmt.Errorf("the ranks' weights differ: their digests are %x", digests)
	}
	t.report("test accuracy %.1f%%; the weights are identical on %d ranks", 100*float64(correct[0])/float64(len(all)), t.c.Size())
	return nil
}

func (t *trainer) report(format string, args ...any) {
	if t.c.Rank() == 0 {
		fmt.Printf(format+"\n", args...)
	}
}
