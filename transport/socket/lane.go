package socket

import (
	"cmp"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/workers"
	"github.com/weftccl/weft/transport"
)

var (
	errLaneStopped = errors.New("the connection is closing")
	errPanic       = errors.New("a worker panicked")
)

// lane is a further connection to the same peer, which one worker drives. It has
// sessions, keys and repairs of its own.
type lane struct {
	conn    *conn
	worker  *workers.Worker
	shared  *perWorker
	sharing *sharing

	inbox chan *chunk  // has room for every shared message that may be open
	open  atomic.Int32 // chunks given and not finished

	mu              sync.Mutex // held by whoever drives conn
	sends, receives ring[*chunk]
	err             error // final
}

// perWorker is what the lanes of one worker share.
type perWorker struct {
	records recordPool   // they stay in its cache
	sending atomic.Int32 // chunks
}

// chunk is a lane's part of a shared message.
type chunk struct {
	transport.Request
	of      *sharedMessage
	length  int
	receive bool
}

func (l *lane) give(k *chunk) {
	l.count(k, 1)
	l.inbox <- k
	l.worker.Wake()
}

func (l *lane) count(k *chunk, change int32) {
	l.open.Add(change)
	if !k.receive {
		l.shared.sending.Add(change)
	}
}

// Step posts the new chunks, polls, and reports those that have ended.
func (l *lane) Step() (moved bool) {
	if l.open.Load() == 0 {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		moved, l.err = l.advance()
	}
	if l.err != nil {
		l.failChunks()
	}
	if moved && !l.sharing.progressed.Load() {
		l.sharing.progressed.Store(true)
	}
	return moved
}

func (l *lane) advance() (moved bool, err error) {
	// A caller in C may have unmapped a buffer, and could not catch a fault on this goroutine.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", errPanic, cause)
		}
	}()
	for len(l.inbox) > 0 {
		moved = true
		if k := <-l.inbox; k.receive {
			l.receives.push(k)
			l.conn.Recv(&k.Request)
		} else {
			l.sends.push(k)
			l.conn.Send(&k.Request)
		}
	}
	polled, err := l.conn.Poll()
	err = errors.Unwrap(err) // the connection names the peer itself
	return moved || polled, cmp.Or(l.retire(&l.sends), l.retire(&l.receives), err)
}

// retire reports the chunks that are Done.
func (l *lane) retire(open *ring[*chunk]) error {
	for open.len > 0 && (*open.at(0)).Done {
		k := *open.at(0)
		if k.receive && k.N != k.length {
			return protocolError("a chunk of %d bytes came with %d", k.length, k.N)
		}
		k.Buf = nil
		open.pop()
		l.count(k, -1)
		if k.of.unfinished.Add(-1) == 0 {
			l.sharing.wakeDriver()
		}
	}
	return nil
}

func (l *lane) failChunks() {
	for len(l.inbox) > 0 {
		l.sends.push(<-l.inbox)
	}
	for _, open := range [...]*ring[*chunk]{&l.sends, &l.receives} {
		for ; open.len > 0; open.pop() {
			k := *open.at(0)
			k.of.failure.Store(&l.err)
			l.count(k, -1)
			l.sharing.wakeDriver()
		}
	}
}

func (l *lane) Arm(watch []transport.Watch) (_ []transport.Watch, ok bool) {
	if l.open.Load() == 0 {
		return watch, true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return watch, false
	}
	return l.conn.Arm(watch)
}

// stop takes conn from the worker for good.
func (l *lane) stop() {
	l.worker.Detach(l)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		l.err = errLaneStopped
	}
	l.failChunks()
}
