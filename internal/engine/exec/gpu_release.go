package exec

import (
	"errors"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
)

// release lets the stream of a collective that has failed go on, and returns the communicator's error.
func (s *Streams) release(t *task, err error) error {
	err = s.device.Load().Fail(err)
	if !t.connects {
		s.spoil(t)
	}
	return err
}

func (s *Streams) spoil(t *task) {
	if t.shares {
		staging := s.executor.shared.Load().staging
		staging.Failed().CompareAndSwap(0, uint32(staging.LocalRank+1))
	}
	s.poison.Do(s.ring.Poison)
	t.sem.Release()
}

// Close releases every stream, in graphs too. It follows the closing of the queue.
func (s *Streams) Close() {
	// First without the lock, which a caller may hold while its stream is full.
	s.pump.wait()
	s.awaitPeers()
	s.graphs.release(s)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.pump.wait()
	s.graphs.release(s)
	s.graphs.watcher.Wait()
}

// awaitPeers gives the other ranks' kernels a moment to finish with this one's staging buffers.
func (s *Streams) awaitPeers() {
	shared := s.executor.shared.Load()
	if shared == nil || shared.staging == nil {
		return
	}
	const longest = 5 * time.Second
	staging, began := shared.staging, time.Now()
	for localRank := range staging.Geometry.Ranks {
		for staging.Calls(localRank).Load() < staging.Calls(staging.LocalRank).Load() && s.Group.Fault() == nil && time.Since(began) < longest {
			wait.Doze(began)
		}
	}
}

// Free gives back the GPU. It follows the closing of the connections.
func (s *Streams) Free() (err error) {
	detach := func() {}
	if shared := s.executor.shared.Load(); shared != nil {
		detach = shared.detach
	}
	d := s.device.Load()
	if d == nil {
		detach()
		return nil
	}
	if s.direct.memory != nil {
		err = s.direct.memory.Registration.Close()
	}
	return errors.Join(err, d.Retire(detach))
}
