package transporttest

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

func (e *end) closeAndFlush() error {
	ctx, cancel := e.f.deadline()
	defer cancel()
	return e.Close(ctx)
}

// abandon closes the end without waiting for the peer.
func (f *fixture) abandon(e *end) {
	f.Helper()
	f.within(f.Timeout, "Close, whose context has ended,", func() { _ = e.Close(wait.Ended) })
}

// fails checks that the end's open requests come to an error, and that it stays.
func (e *end) fails(finish func(*end) error) error {
	switch err := finish(e); {
	case err == nil:
		return errors.New("a request finished though the peer had closed")
	case errors.Is(err, errHung):
		return errors.New("the peer closed, and Poll reported no error")
	}
	for range 3 {
		if _, err := e.Poll(); err == nil {
			return errors.New("an error was not final: a later Poll succeeded")
		}
	}
	return nil
}

func (e *end) spinUntilDone() error { return drive(e.f.Timeout, e) }

func checkCloseDelivers(f *fixture) {
	a, b := f.pair()
	// A message that a never reads must not cost b its own, as a TCP reset would.
	b.send(99, 8)
	f.finish("a short send", b)
	var sends []*request
	for i := range 8 {
		sends = append(sends, a.send(i, transport.EagerLimit-i))
		if i == 0 {
			f.finish("a short send", a)
		}
	}
	f.pollBriefly(a)
	done := 0
	for done < len(sends) && sends[done].Done {
		done++
	}
	closed := make(chan struct{})
	f.concurrently("sends that were Done before Close",
		func() error {
			defer close(closed)
			_ = a.closeAndFlush() // It may complain of the sends that it abandons.
			return nil
		},
		func() error {
			select {
			case <-closed:
			case <-time.After(f.Settle): // Close may wait for the receives.
			}
			for i := range done {
				r := b.recv(transport.EagerLimit)
				if err := errors.Join(b.spinUntilDone(), r.verify(i, transport.EagerLimit-i)); err != nil {
					return err
				}
			}
			return nil
		})
}

func checkPeerClosed(f *fixture) {
	for _, finish := range []func(*end) error{(*end).spinUntilDone, (*end).sleepUntilDone} {
		a, b := f.pair()
		f.transfer(a, b, 0, 8, 8)
		b.recv(8)
		f.concurrently("a receive from a peer that closes",
			func() error { return b.fails(finish) },
			func() error { return errors.Join(b.awaitIdle(b.posts), a.closeAndFlush()) })
	}

	a, b := f.pair()
	s := a.send(0, f.Large)
	f.pollBriefly(a)
	if !s.Done { // A back end may buffer even this much.
		f.abandon(b)
		// The send may still finish, into a buffer; it must not hang.
		if errors.Is(a.sleepUntilDone(), errHung) {
			f.Error("a send to a peer that closed neither finished nor failed")
		}
	}
}

func checkCloseAbandons(f *fixture) {
	for _, length := range []int{8, f.Large} {
		a, b := f.pair()
		r := b.recv(length)
		f.pollBriefly(b)
		f.abandon(b)
		before := bytes.Clone(r.padded)
		a.send(0, length)
		_ = drive(f.Settle, a) // It may finish, fail or wait.
		if r.Done || !bytes.Equal(r.padded, before) {
			f.Errorf("a receive of %d bytes was touched after Close", length)
		}
	}

	a, b := f.pair()
	s := a.send(1, f.Large)
	f.pollBriefly(a)
	f.abandon(a)
	clear(s.Buf)
	r := b.recv(f.Large)
	switch err := b.spinUntilDone(); {
	case errors.Is(err, errHung):
		f.Error("the receive of an abandoned send neither finished nor failed")
	case r.Done:
		f.must("a send buffer was read after Close", r.verify(1, f.Large))
	}
}

// resources are what the process has that a transport could leak.
type resources struct{ Goroutines, Descriptors, SharedMappings int }

func countResources() resources {
	// Where the system does not list them, they count as none.
	fds, _ := os.ReadDir("/dev/fd")
	maps, _ := os.ReadFile("/proc/self/maps")
	return resources{runtime.NumGoroutine(), len(fds), strings.Count(string(maps), " rw-s ")}
}

func checkLeaks(f *fixture) {
	cycle := func() {
		a, b := f.pair()
		f.transfer(a, b, 0, min(f.Large, 100_000), f.Large)
		b.recv(8)
		_, err := b.sleep(0)
		f.must("Arm", err)
		f.close()
	}
	cycle() // A library may keep something from its first use.
	time.Sleep(f.Settle)
	before := countResources()
	for range 3 {
		f.open()
		cycle()
	}
	for deadline := time.Now().Add(f.Timeout / 4); ; time.Sleep(time.Millisecond) {
		after := countResources()
		if after.Goroutines <= before.Goroutines && after.Descriptors <= before.Descriptors && after.SharedMappings <= before.SharedMappings {
			return
		}
		if time.Now().After(deadline) {
			f.Fatalf("before: %+v; after three rounds of Open, Connect and Close: %+v", before, after)
		}
	}
}
