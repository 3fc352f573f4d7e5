package transporttest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

const (
	guardLength = 67 // odd, so that buffers are unaligned
	guardByte   = 0xA5
)

var errHung = errors.New("no progress before the timeout")

// end is a Conn with the requests that are open on it.
type end struct {
	transport.Conn
	f            *fixture
	sends, recvs []*request
	moved        bool // some Poll has said so

	posts  int64
	idleAt atomic.Int64 // posts, when its driver last had nothing to do but wait
}

// request is a Request whose buffer lies between guard bytes.
type request struct {
	transport.Request
	padded []byte
}

func newRequest(length int) *request {
	r := &request{padded: bytes.Repeat([]byte{guardByte}, length+2*guardLength)}
	if length > 0 {
		r.Buf = r.padded[guardLength : guardLength+length]
	}
	return r
}

// contents is Buf as the CPU may see it.
func (r *request) contents() []byte {
	if r.GPU {
		return r.padded[guardLength:][:len(r.Buf)]
	}
	return r.Buf
}

// payload returns the bytes of the message with this number.
func payload(number, length int) []byte {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(number))
	block := make([]byte, min(length, 8191)) // a prime, so no chunk repeats another
	_, _ = rand.NewChaCha8(seed).Read(block) // It never fails.
	return bytes.Repeat(block, length/max(len(block), 1)+1)[:length]
}

// tagOf spreads a message's number over all 64 bits.
func tagOf(number int) uint64 { return ^(uint64(number) * 0x9E3779B97F4A7C15) }

func (e *end) send(number, length int) *request {
	r := newRequest(length)
	e.sendFrom(r, number)
	return r
}

func (e *end) sendFrom(r *request, number int) {
	copy(r.contents(), payload(number, len(r.Buf)))
	r.Tag = tagOf(number)
	e.postSend(r)
}

func (e *end) postSend(r *request) {
	e.posts++
	e.sends = append(e.sends, r)
	e.Send(&r.Request)
	if r.Done {
		clear(r.contents())
	}
}

func (e *end) recv(length int) *request {
	r := newRequest(length)
	e.postRecv(r)
	return r
}

func (e *end) postRecv(r *request) {
	r.Tag, r.N = 12345, -1 // what a reused request might hold
	e.posts++
	e.recvs = append(e.recvs, r)
	e.Recv(&r.Request)
}

// verify checks a finished receive against the message that it should hold.
func (r *request) verify(number, length int) error {
	guard := bytes.Repeat([]byte{guardByte}, guardLength)
	switch {
	case !r.Done:
		return fmt.Errorf("message %d of %d bytes never arrived", number, length)
	case r.N != length:
		return fmt.Errorf("message %d: N is %d, want %d", number, r.N, length)
	case r.Tag != tagOf(number):
		return fmt.Errorf("message %d of %d bytes: Tag is %#x, want %#x", number, length, r.Tag, tagOf(number))
	case !bytes.HasPrefix(r.padded, guard) || !bytes.HasSuffix(r.padded, guard):
		return fmt.Errorf("message %d of %d bytes was written outside a buffer of %d", number, length, len(r.Buf))
	case length <= len(r.Buf) && !bytes.Equal(r.contents()[:length], payload(number, length)):
		return fmt.Errorf("message %d of %d bytes arrived with the wrong contents", number, length)
	}
	return nil
}

// busy forgets the finished requests and reports whether any are open. It
// overwrites the buffers of finished sends, which are the caller's again.
func (e *end) busy() (bool, error) {
	e.sends = slices.DeleteFunc(e.sends, func(r *request) bool {
		if r.Done {
			clear(r.contents())
		}
		return r.Done
	})
	for len(e.recvs) > 0 && e.recvs[0].Done {
		e.recvs = e.recvs[1:]
	}
	if slices.ContainsFunc(e.recvs, func(r *request) bool { return r.Done }) {
		return false, errors.New("a receive finished before one that was posted earlier")
	}
	return len(e.sends)+len(e.recvs) > 0, nil
}

// step polls once, if a request is open.
func (e *end) step() (open, moved bool, err error) {
	open, err = e.busy()
	if !open {
		return false, false, err
	}
	moved, err = e.Poll()
	e.moved = e.moved || moved
	open, orderErr := e.busy()
	return open, moved, errors.Join(err, orderErr)
}

// awaitIdle returns once the end's driver, on another goroutine, has posted so
// many requests in all and waits for them.
func (e *end) awaitIdle(posts int64) error {
	ctx, cancel := e.f.deadline()
	defer cancel()
	return wait.Until(ctx, func() (bool, error) { return e.idleAt.Load() >= posts, nil })
}

// drive polls the ends from one goroutine until their requests finish. It polls
// an end only when those before it are stuck.
func drive(limit time.Duration, ends ...*end) error {
	var backoff wait.Backoff
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); backoff.Idle() {
		anyOpen := false
		for _, e := range ends {
			open, moved, err := e.step()
			if err != nil {
				return err
			}
			anyOpen = anyOpen || open
			if moved && open {
				backoff.Reset()
				break
			}
			e.idleAt.Store(e.posts)
		}
		if !anyOpen {
			return nil
		}
	}
	return errHung
}

// finish drives the ends and fails the test unless all their requests finish.
func (f *fixture) finish(what string, ends ...*end) {
	f.Helper()
	var err error
	f.within(2*f.Timeout, what+": a call that must not block", func() { err = drive(f.Timeout, ends...) })
	f.must(what, err)
}

func (f *fixture) must(what string, err error) {
	f.Helper()
	if err != nil {
		f.Fatalf("%s: %v", what, err)
	}
}

// sleepUntilDone finishes the end's requests as a driver that never spins.
func (e *end) sleepUntilDone() error {
	for deadline := time.Now().Add(e.f.Timeout); time.Now().Before(deadline); {
		open, moved, err := e.step()
		if !open || err != nil {
			return err
		}
		if !moved {
			if _, err := e.sleep(time.Until(deadline)); err != nil {
				return err
			}
		}
	}
	return fmt.Errorf("the driver slept and was not woken: %w", errHung)
}

// sleep arms, polls once more, and waits if nothing moved. It reports whether a
// descriptor, or movement, cut the wait short.
func (e *end) sleep(limit time.Duration) (woken bool, err error) {
	earlier := transport.Watch{FD: -7}
	watch, ok := e.Arm([]transport.Watch{earlier})
	if ok && (len(watch) < 2 || watch[0] != earlier) {
		return false, fmt.Errorf("Arm must append descriptors to its argument; it returned %v", watch) //nolint:staticcheck // Arm is a name.
	}
	if open, moved, err := e.step(); !open || moved || err != nil {
		return true, err
	}
	e.idleAt.Store(e.posts)
	if !ok {
		time.Sleep(wait.ShortestNap)
		return false, nil
	}
	var fds []unix.PollFd
	for _, w := range watch[1:] {
		fd := unix.PollFd{Fd: int32(w.FD), Events: unix.POLLIN}
		if w.Write {
			fd.Events |= unix.POLLOUT
		}
		fds = append(fds, fd)
	}
	for deadline := time.Now().Add(limit); ; {
		n, err := unix.Poll(fds, int(max(time.Until(deadline), 0).Milliseconds())+1)
		if !errors.Is(err, unix.EINTR) {
			return n > 0, err
		}
	}
}

// concurrently runs the drivers, each on its own goroutine.
func (f *fixture) concurrently(what string, drivers ...func() error) {
	f.Helper()
	results := make(chan error, len(drivers))
	for _, driver := range drivers {
		go func() { results <- driver() }()
	}
	var err error
	f.within(4*f.Timeout, what, func() {
		for range drivers {
			err = errors.Join(err, <-results)
		}
	})
	f.must(what, err)
}
