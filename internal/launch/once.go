package launch

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/control"
)

// A broadcast gives every rank the bytes that rank 0 passes to it. It blocks
// until all ranks call it, cannot be cancelled, and works once in a process.
type broadcast func(fromRankZero []byte) ([]byte, error)

// onceStore makes a Store of an MPI launcher's broadcast.
//
// These launchers end the job when a rank exits without saying goodbye, and
// hear nothing after the goodbye. A library cannot know which Join is the
// last, so it says goodbye in the first. That broadcast carries the first
// value, and the address of a relay on rank 0 that serves the later ones.
type onceStore struct {
	once    *onceState
	rank    int
	share   broadcast
	network Network
}

// Network is where rank 0 may listen.
type Network struct {
	Ifname    string `setting:"WEFT_SOCKET_IFNAME"`
	PortRange string `setting:"WEFT_PORT_RANGE"`
}

// Confine makes a launcher's store listen only within n, whatever the environment
// said. It returns any other store as it is.
func (n Network) Confine(store control.Store) control.Store {
	if s, ok := store.(*onceStore); ok {
		return &onceStore{s.once, s.rank, s.share, n}
	}
	return store
}

var errNotRankZero = errors.New("only rank 0 can put a value in the launcher's store")

// processOnce is global because the link to the launcher is.
var processOnce onceState

type onceState struct {
	start sync.Once
	relay relay // rank 0's

	done     chan struct{} // closed when greeting and err are set
	greeting greeting
	err      error
	spent    atomic.Bool // the greeting's value has been handed out
}

// greeting is what the one broadcast carries.
type greeting struct {
	Key   string
	Value []byte
	Relay relayAddress
}

func (s *onceStore) Set(ctx context.Context, key string, value []byte) error {
	if s.rank != 0 {
		return errNotRankZero
	}
	s.once.relay.values.Store(key, bytes.Clone(value))
	return s.greet(ctx, func() (greeting, error) {
		at, err := s.once.relay.listen(ctx, s.network)
		return greeting{key, value, at}, err
	})
}

func (s *onceStore) Get(ctx context.Context, key string) ([]byte, error) {
	if err := s.greet(ctx, func() (greeting, error) { return greeting{}, nil }); err != nil {
		return nil, err
	}
	first := &s.once.greeting
	if key == first.Key && !s.once.spent.Swap(true) {
		return first.Value, nil
	}
	return first.Relay.get(ctx, key)
}

// Close withdraws the values, so that the next Join waits for fresh ones.
func (s *onceStore) Close() error {
	s.once.relay.values.Clear()
	return nil
}

// greet starts the broadcast if nobody has, and waits for it.
func (s *onceStore) greet(ctx context.Context, compose func() (greeting, error)) error {
	o := s.once
	o.start.Do(func() {
		o.done = make(chan struct{})
		mine, err := compose()
		go func() {
			defer close(o.done)
			if err == nil {
				o.greeting, err = s.exchange(mine)
			}
			o.err = err
		}()
	})
	select {
	case <-o.done:
		return o.err
	case <-ctx.Done():
		return fmt.Errorf("waiting in the launcher's barrier for every rank to call Join: %w", context.Cause(ctx))
	}
}

func (s *onceStore) exchange(mine greeting) (got greeting, err error) {
	text, err := json.Marshal(mine)
	if err == nil {
		text, err = s.share(text)
	}
	if err == nil {
		err = json.Unmarshal(text, &got)
	}
	if err != nil {
		return got, fmt.Errorf("finding rank 0 through the launcher: %w; set MASTER_ADDR and MASTER_PORT to do without it", err)
	}
	return got, nil
}
