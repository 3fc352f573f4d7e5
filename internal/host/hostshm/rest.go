package hostshm

import (
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/shmem"
)

// A rank that rests does not touch the staging buffers until it has resumed. Once all rest and
// have finished the same epoch, the buffers hold nothing, and their memory goes back to the system.

// restState is shared. Its lock is a count of the times that it was taken or dropped, and
// below that the local rank that took it last.
type restState struct {
	lock     atomic.Uint64
	resting  atomic.Int32
	released atomic.Bool
}

const lockStep = 1 << 32

// Busy says to wait until a local rank has raised a word to a value. The zero value says not to.
type Busy struct {
	LocalRank int
	Word      *atomic.Uint64
	Until     uint64
}

func (r *Region) lock() Busy {
	for word := &r.rest.lock; ; {
		was := word.Load()
		next := was - was%lockStep + lockStep
		if was&lockStep != 0 {
			return Busy{int(was % lockStep % uint64(r.geometry.Ranks)), word, next}
		}
		if word.CompareAndSwap(was, next+uint64(r.LocalRank)) {
			return Busy{}
		}
	}
}

func (r *Region) unlock() {
	r.rest.lock.Add(lockStep)
	r.wakeSleepers()
}

func (r *Region) stagingExtent() (offset, bytes int64) {
	return int64(r.geometry.stagingsAt()), int64(r.geometry.Stagings * r.geometry.StagingBytes)
}

// Rest begins a rest or goes on with one, between epochs. It does nothing while another
// rank is changing its own state, so the caller repeats it until Released.
func (r *Region) Rest() {
	if r.lock().Word != nil {
		return
	}
	defer r.unlock()
	if !r.resting {
		r.resting = true
		r.rest.resting.Add(1)
	}
	if int(r.rest.resting.Load()) < r.geometry.Ranks {
		return
	}
	for localRank := range r.geometry.Ranks {
		if r.Finished(localRank).Load() != r.epoch {
			return // one has run ahead, and left data for the others
		}
	}
	r.rest.released.Store(true)
	offset, bytes := r.stagingExtent()
	_ = shmem.Release(r.segment.FD(), offset, bytes) // failing that, the memory stays
}

// Resting reports whether this rank must Resume before it uses a staging buffer.
func (r *Region) Resting() bool { return r.resting }

// Released reports whether the staging buffers have no memory. Any goroutine may call it.
func (r *Region) Released() bool { return r.rest.released.Load() }

// Resume ends a rest, unless it is to be called again after a wait.
func (r *Region) Resume() (Busy, error) {
	if busy := r.lock(); busy.Word != nil {
		return busy, nil
	}
	defer r.unlock()
	if r.Released() {
		offset, bytes := r.stagingExtent()
		if err := shmem.Reserve(r.segment.FD(), offset, bytes); err != nil {
			return Busy{}, err
		}
		r.rest.released.Store(false)
	}
	r.resting = false
	r.rest.resting.Add(-1)
	return Busy{}, nil
}
