package weft_test

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft"
)

// patience ends a test that hangs, on however busy a machine.
const patience = 2 * time.Minute

// store is a weft.Store for ranks in one process.
type store struct {
	mu     sync.Mutex
	values map[string][]byte
}

func (s *store) Set(_ context.Context, key string, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[key] = value
	return nil
}

func (s *store) Get(ctx context.Context, key string) ([]byte, error) {
	for ; ctx.Err() == nil; time.Sleep(200 * time.Microsecond) {
		s.mu.Lock()
		value, ok := s.values[key]
		s.mu.Unlock()
		if ok {
			return value, nil
		}
	}
	return nil, ctx.Err()
}

// setting edits one rank's Config.
type setting func(*weft.Config)

func transports(names ...string) setting { return func(c *weft.Config) { c.Transports = names } }

func algo(name string) setting { return func(c *weft.Config) { c.Algo = name } }

// hosts deals the ranks out to so many pretend hosts.
func hosts(n int) setting { return func(c *weft.Config) { c.HostID = fmt.Sprint("host", c.Rank%n) } }

func reproducible(c *weft.Config) { c.Reproducible = true }

// eachRank runs f on n goroutines and waits for them.
func eachRank(n int, f func(rank int)) {
	var wg sync.WaitGroup
	for rank := range n {
		wg.Go(func() { f(rank) })
	}
	wg.Wait()
}

// tryJoin joins n ranks in this process, on loopback.
func tryJoin(ctx context.Context, n int, settings ...setting) ([]*weft.Comm, []error) {
	comms, errs, meeting := make([]*weft.Comm, n), make([]error, n), &store{values: map[string][]byte{}}
	eachRank(n, func(rank int) {
		cfg := weft.Config{Rank: rank, Size: n, Addr: "127.0.0.1:1", Store: meeting, Log: slog.New(slog.DiscardHandler)}
		for _, set := range settings {
			set(&cfg)
		}
		comms[rank], errs[rank] = weft.Join(ctx, cfg)
	})
	return comms, errs
}

// job runs body on each of n ranks. An error on one stops the others.
func job(t *testing.T, n int, body func(context.Context, *weft.Comm) error, settings ...setting) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	comms, errs := tryJoin(ctx, n, settings...)
	eachRank(n, func(rank int) {
		c, err := comms[rank], errs[rank]
		if err == nil {
			err = body(ctx, c)
		}
		if err != nil {
			t.Errorf("rank %d: %v", rank, err)
			c.Abort(err)
		}
		if err := c.Close(); err != nil {
			t.Errorf("rank %d: Close: %v", rank, err)
		}
	})
}

// paths are the main ways for data to travel.
var paths = []struct {
	name string
	set  setting
}{
	{"shm", transports("shm")},
	{"socket", transports("socket")},
	{"hosts", hosts(2)},
}

// onEveryPath runs body as a job of n ranks on each path.
func onEveryPath(t *testing.T, n int, body func(context.Context, *weft.Comm) error, settings ...setting) {
	t.Helper()
	for _, path := range paths {
		t.Run(path.name, func(t *testing.T) { job(t, n, body, append(settings, path.set)...) })
	}
}

// ranOnly checks that every AllReduce so far, and at least one, ran an algorithm.
func ranOnly(c *weft.Comm, algorithm string) error {
	if ran := c.Stats().Algorithms["AllReduce"]; len(ran) != 1 || ran[algorithm] == 0 {
		return fmt.Errorf("AllReduce ran %v, want only %s", ran, algorithm)
	}
	return nil
}

func filled[T any](n int, at func(i int) T) []T {
	s := make([]T, n)
	for i := range s {
		s[i] = at(i)
	}
	return s
}

// expect returns err, or else the first difference between got and want.
func expect[T comparable](what string, err error, got []T, want func(i int) T) error {
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	for i, v := range got {
		if v != want(i) {
			return fmt.Errorf("%s: element %d of %d is %v, want %v", what, i, len(got), v, want(i))
		}
	}
	return nil
}
