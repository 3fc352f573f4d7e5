package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/weftccl/weft"
)

type usage struct{ MemoryKiB, Descriptors, Written int }

func (s scenario) readUsage() (usage, error) {
	field := "VmHWM:"
	if s.idle > 0 {
		field = "VmRSS:"
	}
	memory, err1 := procField("status", field)
	written, err2 := procField("io", "wchar:")
	open, err3 := os.ReadDir("/proc/self/fd")
	return usage{memory, len(open), written}, errors.Join(err1, err2, err3)
}

func procField(file, name string) (value int, err error) {
	text, err := os.ReadFile("/proc/self/" + file)
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(text), name)
	if _, err := fmt.Sscan(rest, &value); err != nil {
		return 0, fmt.Errorf("/proc/self/%s has no %s", file, name)
	}
	return value, nil
}

func (s scenario) playRank(ctx context.Context, w io.Writer) error {
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	if s.perHost > 0 {
		cfg.HostID = fmt.Sprint("host", cfg.Rank/s.perHost)
	}
	count := max(int(s.size)/4/cfg.Size, 1) * cfg.Size
	src, dst := make([]float32, count), make([]float32, count)
	for i := range src {
		src[i] = float32(cfg.Rank + i%251)
		dst[i] = -1
	}

	before, err := s.readUsage()
	if err != nil {
		return err
	}
	c, err := weft.Join(ctx, cfg)
	if err != nil {
		return err
	}
	joined, err1 := s.readUsage()
	idle, err := s.leaveIdle(ctx, c, dst, src)
	if err == nil {
		err = s.work(ctx, c, dst, src)
	}
	after, err2 := s.readUsage()
	// Nobody closes before everybody has counted.
	err = errors.Join(err, err1, err2, c.Barrier(ctx))
	for _, sub := range idle {
		err = errors.Join(err, sub.Close())
	}
	if err := errors.Join(err, c.Close()); err != nil {
		return err
	}
	return json.NewEncoder(w).Encode(usage{after.MemoryKiB - before.MemoryKiB, after.Descriptors - before.Descriptors, joined.Written - before.Written})
}

// leaveIdle makes the communicators that --idle asks for, uses them and waits.
func (s scenario) leaveIdle(ctx context.Context, c *weft.Comm, dst, src []float32) (idle []*weft.Comm, err error) {
	for range s.idle {
		sub, err := c.Split(ctx, 0, c.Rank())
		if err != nil {
			return idle, err
		}
		idle = append(idle, sub)
		if err := s.work(ctx, sub, dst, src); err != nil {
			return idle, err
		}
	}
	if s.idle > 0 {
		time.Sleep(3 * time.Second)
	}
	return idle, nil
}

func (s scenario) work(ctx context.Context, c *weft.Comm, dst, src []float32) error {
	n := c.Size()
	if block := len(src) / n; s.every {
		if err := errors.Join(
			weft.Broadcast(ctx, c, dst, 0),
			weft.Reduce(ctx, c, dst, src, weft.Sum, 0),
			weft.ReduceScatter(ctx, c, dst[:block], src, weft.Sum),
			weft.AllGather(ctx, c, dst, src[:block]),
			weft.Gather(ctx, c, dst, src[:block], 0),
			weft.Scatter(ctx, c, dst[:block], src, 0),
			weft.AllToAll(ctx, c, dst, src),
		); err != nil {
			return err
		}
	}
	if err := weft.AllReduce(ctx, c, dst, src, weft.Sum); err != nil {
		return err
	}
	for i, got := range dst {
		if want := float32(n*(n-1)/2 + n*(i%251)); got != want {
			return fmt.Errorf("element %d is %v, want %v", i, got, want)
		}
	}
	return nil
}
