// Package testrank gives tests ranks, as goroutines or as processes, and a place
// for them to meet. It does not import weft, so that any layer's tests can use it.
package testrank

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"

	_ "github.com/weftccl/weft/internal/testing/testenv" // for the environment that it sets
	"github.com/weftccl/weft/internal/tools/spawn"
)

// Each runs f on n goroutines and waits for them.
func Each(n int, f func(rank int)) {
	var wg sync.WaitGroup
	for rank := range n {
		wg.Go(func() { f(rank) })
	}
	wg.Wait()
}

// Port returns a TCP port that stays reserved until the test ends. Any number
// of Joins may listen on it in turn, and the kernel gives it to no bind to
// port 0 and to no outgoing connection, in any process.
func Port(tb testing.TB) int {
	tb.Helper()
	port, err := spawn.ReservePort()
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = port.Close() })
	return port.Number
}

// Addr returns a rendezvous address on loopback, with a reserved [Port].
func Addr(tb testing.TB) string {
	tb.Helper()
	return fmt.Sprint("127.0.0.1:", Port(tb))
}

// Store is a weft.Store for ranks in one process. The zero value is empty.
type Store struct {
	mu      sync.Mutex
	values  map[string][]byte
	waiters []chan struct{} // closed by the next Set
}

// Set creates or replaces a key.
func (s *Store) Set(_ context.Context, key string, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values == nil {
		s.values = map[string][]byte{}
	}
	s.values[key] = slices.Clone(value)
	for _, waiter := range s.waiters {
		close(waiter)
	}
	s.waiters = nil
	return nil
}

// Get waits until the key exists, and returns its latest value.
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	for ctx.Err() == nil {
		s.mu.Lock()
		if value, ok := s.values[key]; ok {
			s.mu.Unlock()
			return slices.Clone(value), nil
		}
		changed := make(chan struct{})
		s.waiters = append(s.waiters, changed)
		s.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}
