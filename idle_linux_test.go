package weft_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
)

// fullRegions counts this process's shared files, and those that have memory for most of their length.
func fullRegions() (full, all int) {
	names, _ := filepath.Glob("/proc/self/fd/*")
	seen := map[uint64]bool{}
	for _, name := range names {
		var stat syscall.Stat_t
		target, _ := os.Readlink(name)
		if !strings.HasPrefix(target, "/memfd:weft") || syscall.Stat(name, &stat) != nil || seen[stat.Ino] {
			continue
		}
		seen[stat.Ino] = true
		if stat.Blocks*512 > stat.Size/2 {
			full++
		}
	}
	return full, len(seen)
}

// splitAndUse makes so many communicators of all the ranks, and runs use on each.
func splitAndUse(ctx context.Context, c *weft.Comm, count int, use func(*weft.Comm) error) (subs []*weft.Comm, closeAll func(), err error) {
	for i := 0; i < count && err == nil; i++ {
		var sub *weft.Comm
		sub, err = c.Split(ctx, 0, c.Rank())
		if err == nil {
			subs = append(subs, sub)
			err = use(sub)
		}
	}
	return subs, func() {
		for _, sub := range subs {
			_ = sub.Close()
		}
	}, err
}

func TestIdleCommunicatorsGiveBackSharedMemory(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		subs, closeAll, err := splitAndUse(ctx, c, 8, func(sub *weft.Comm) error { return trials(50_000)(ctx, sub) })
		defer closeAll()
		if err != nil {
			return err
		}
		// The root runs ahead, and its data waits in a staging buffer while all are idle.
		buf := filled(20_000, func(i int) int { return i * (1 - c.Rank()) })
		if c.Rank() == 0 {
			err = weft.Broadcast(ctx, subs[0], buf, 0)
		}
		for i := 0; i < 2 && err == nil; i++ {
			// Later ones, so that this is not among the last used.
			err = errors.Join(subs[6+i].Barrier(ctx), subs[4+i].Barrier(ctx))
		}
		for full, all := fullRegions(); err == nil && all-full < 4; full, all = fullRegions() {
			time.Sleep(50 * time.Millisecond)
			if ctx.Err() != nil {
				return fmt.Errorf("%d of %d regions keep their memory", full, all)
			}
		}
		time.Sleep(time.Second) // for the first one's rest
		if err := errors.Join(err, c.Barrier(ctx)); err != nil {
			return err
		}
		if c.Rank() == 1 {
			err = weft.Broadcast(ctx, subs[0], buf, 0)
		}
		err = expect("a broadcast across a rest", err, buf, func(i int) int { return i })
		for _, sub := range subs {
			err = errors.Join(err, trials(50_000)(ctx, sub), ranBy(sub, "shared", "Broadcast"))
		}
		return err
	}, transports("shm"))
}

func TestIdleCommunicatorsKeepNoScratch(t *testing.T) {
	const comms, count = 12, 1 << 20
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		buf := make([]float32, count)
		use := func(sub *weft.Comm) error {
			return errors.Join(weft.AllReduce(ctx, sub, buf, buf, weft.Sum), ranOnly(sub, "ring"))
		}
		err := errors.Join(use(c), c.Barrier(ctx))
		before := heap()
		_, closeAll, splitErr := splitAndUse(ctx, c, comms, use)
		defer closeAll()
		// A ring's scratch is 1 MiB.
		if each := (heap() - before) / (2 * comms); each > 512<<10 {
			err = errors.Join(err, fmt.Errorf("a communicator keeps %d bytes", each))
		}
		return errors.Join(err, splitErr, c.Barrier(ctx), use(c))
	}, transports("socket"), algo("ring"))
}
