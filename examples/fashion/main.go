// Command fashion trains a small network on Fashion-MNIST, data-parallel, and
// carries on when a rank dies, with a replacement if one comes.
//
//	weft run -n 4 --restarts 1 ./fashion -kill-rank 2
//	weft run -n 4 --keep-going ./fashion -kill-rank 2
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/weftccl/weft"
)

const debianData = "/usr/share/datasets/fashion-mnist"

type options struct {
	data                     string
	epochs, batch, bucketKiB int
	killRank, killStep       int
	wait                     time.Duration
}

func main() {
	var o options
	flag.StringVar(&o.data, "data", debianData, "the `folder` of the four Fashion-MNIST files")
	flag.IntVar(&o.epochs, "epochs", 1, "passes over the training set")
	flag.IntVar(&o.batch, "batch", 128, "images in a step, over all ranks")
	flag.IntVar(&o.bucketKiB, "bucket", 32, "`KiB` of gradients that start an allreduce")
	flag.IntVar(&o.killRank, "kill-rank", -1, "this `rank` kills itself, to show the others carry on")
	flag.IntVar(&o.killStep, "kill-step", 200, "the `step` at which it does")
	flag.DurationVar(&o.wait, "wait", 3*time.Second, "how long to wait for a replacement before training on without it")
	flag.Parse()
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "fashion:", err)
		os.Exit(1)
	}
}

func run(o options) error {
	train, err := load(o.data, "train")
	if err != nil {
		return err
	}
	test, err := load(o.data, "t10k")
	if err != nil {
		return err
	}
	if o.epochs < 1 || o.batch < 1 || o.batch > len(train.labels) {
		return fmt.Errorf("want -epochs of at least 1, and -batch from 1 to %d", len(train.labels))
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	c, err := weft.Join(ctx, cfg) // in a replacement, this is JoinRunning
	if err != nil {
		return err
	}
	t := newTrainer(o, c, cfg.Size, train, test)
	if c.Member(c.Rank()).ID == o.killRank {
		t.beforeStep = func(step int) {
			if step == o.killStep {
				_ = syscall.Kill(os.Getpid(), syscall.SIGKILL) // a process may always signal itself
			}
		}
	}
	err = t.run(ctx)
	return errors.Join(err, t.c.Close())
}
