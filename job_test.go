package weft_test

import (
	"fmt"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
)

// setting edits one rank's Config.
type setting = testjob.Option

func transports(names ...string) setting { return func(c *weft.Config) { c.Transports = names } }

func algo(name string) setting { return func(c *weft.Config) { c.Algo = name } }

// hosts deals the ranks out to so many pretend hosts.
func hosts(n int) setting { return func(c *weft.Config) { c.HostID = fmt.Sprint("host", c.Rank%n) } }

func reproducible(c *weft.Config) { c.Reproducible = true }

var job = testjob.Run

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
func onEveryPath(t *testing.T, n int, body testjob.Body, settings ...setting) {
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
