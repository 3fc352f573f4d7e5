package transporttest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// lengths covers every short length, and the edges of every power of two.
func (f *fixture) lengths() []int {
	var lengths []int
	for n := range min(f.Messages, 140) {
		lengths = append(lengths, n)
	}
	for n := 256; n < f.Large && n <= 1<<20; n *= 2 {
		lengths = append(lengths, n-1, n, n+1)
	}
	return append(lengths, f.Large)
}

// classes has one length of each kind that back ends treat differently.
func (f *fixture) classes() []int {
	return []int{0, 8, 1000, transport.EagerLimit, transport.EagerLimit + 1, min(100_000, f.Large), f.Large}
}

// mixedLengths returns a seeded series, mostly short.
func (f *fixture) mixedLengths(count int) []int {
	rng := rand.New(rand.NewPCG(1, uint64(count)))
	lengths := make([]int, count)
	for i := range lengths {
		limits := []int{1, 64, 64, 512, 2 * transport.EagerLimit, 2 * transport.EagerLimit, 40_000, 300_000}
		lengths[i] = rng.IntN(min(limits[rng.IntN(len(limits))], f.Large))
	}
	return lengths
}

// transfer moves one message into a buffer of the given room, and checks it.
func (f *fixture) transfer(from, to *end, number, length, room int) {
	f.Helper()
	var r *request
	if number%2 == 0 {
		r = to.recv(room)
	}
	from.send(number, length)
	if r == nil {
		r = to.recv(room)
	}
	what := fmt.Sprintf("%d bytes into a buffer of %d", length, room)
	f.finish(what, from, to)
	f.must(what, r.verify(number, length))
}

func checkLengths(f *fixture) {
	a, b := f.pair()
	for i, length := range f.lengths() {
		f.transfer(a, b, i, length, length)
		f.transfer(b, a, i+1, length, length+i%3*5000)
	}
}

// checkOrder also holds each side back in turn, far past any buffering.
func checkOrder(f *fixture) {
	a, b := f.pair()
	lengths := f.mixedLengths(f.Messages)
	for _, sendsFirst := range []bool{true, false} {
		recvs := make([]*request, len(lengths))
		postSends := func() {
			for i, length := range lengths {
				a.send(i, length)
			}
		}
		postRecvs := func() {
			for i, length := range lengths {
				recvs[i] = b.recv(length + i%2*100)
			}
		}
		early := a
		post := [2]func(){postSends, postRecvs}
		if !sendsFirst {
			early = b
			slices.Reverse(post[:])
		}
		f.within(f.Timeout, "posting with nobody at the other end", post[0])
		f.pollBriefly(early)
		f.within(f.Timeout, "posting", post[1])
		f.finish("a backlog of messages", a, b)
		for i, r := range recvs {
			f.must("a backlog of messages", r.verify(i, lengths[i]))
		}
	}
}

// pollBriefly polls for a while; requests may stay open.
func (f *fixture) pollBriefly(ends ...*end) {
	f.Helper()
	var err error
	f.within(f.Timeout+f.Settle, "Poll with nothing to do", func() { err = drive(f.Settle, ends...) })
	if !errors.Is(err, errHung) {
		f.must("Poll with nothing to do", err)
	}
}

func checkTruncation(f *fixture) {
	a, b := f.pair()
	number := 0
	for _, length := range f.classes()[1:] {
		for _, room := range []int{0, length / 2, length - 1} {
			f.transfer(a, b, number, length, room)
			f.transfer(a, b, number+1, 100, 100)
			number += 3
		}
	}
}

func checkEager(f *fixture) {
	a, b := f.pair()
	// Enough rounds to use up any credit that a connection starts with.
	for i := range max(f.Messages/4, 8) {
		length := []int{transport.EagerLimit, 0, 1, transport.EagerLimit}[i%4]
		a.send(i, length)
		f.finish(fmt.Sprintf("send %d, of %d bytes, with no receive posted", i, length), a)
		r := b.recv(length)
		f.finish("a receive of a finished send", b)
		f.must("a buffered message", r.verify(i, length))
	}
}

// checkNoCallAfterDone lets each end in turn get as far ahead as it can.
func checkNoCallAfterDone(f *fixture) {
	a, b := f.pair()
	for i, length := range f.classes() {
		for _, ends := range [][]*end{{a, b}, {b, a}} {
			a.send(i, length)
			r := b.recv(length)
			f.finish(fmt.Sprintf("%d bytes, with no call on an end that has finished", length), ends...)
			f.must("with the send buffer reused once Done", r.verify(i, length))
		}
	}
}

func checkDoneOnlyInCalls(f *fixture) {
	a, b := f.pair()
	for i, length := range []int{8, f.Large} {
		r := b.recv(length)
		s := a.send(i, length)
		sendDone := s.Done
		time.Sleep(f.Settle)
		if r.Done || s.Done != sendDone {
			f.Fatalf("%d bytes: Done was set outside Send, Recv and Poll", length)
		}
		f.finish("a message", a, b)
	}
}

func checkDuplex(f *fixture) {
	a, b := f.pair()
	a.send(1, f.Large)
	f.pollBriefly(a)
	// With one direction blocked, the other must flow.
	back := a.recv(f.Large)
	b.send(2, f.Large)
	for deadline := time.Now().Add(f.Timeout); !back.Done || len(b.sends) > 0; {
		if time.Now().After(deadline) {
			f.Fatal("a send that waits for its receive holds up the other direction")
		}
		f.pollBriefly(a, b)
	}
	f.must("against a blocked direction", back.verify(2, f.Large))

	forth, back := b.recv(f.Large), a.recv(f.Large)
	b.send(3, f.Large)
	f.finish("both directions at once", a, b)
	f.must("both directions at once", errors.Join(forth.verify(1, f.Large), back.verify(3, f.Large)))
}

func checkMoved(f *fixture) {
	a, b := f.pair()
	f.transfer(a, b, 0, f.Large, f.Large)
	if !b.moved {
		f.Error("a message arrived, and no Poll reported that bytes moved")
	}
	b.recv(8)
	f.pollBriefly(b)
	moves := 0
	for range 100 {
		_, moved, err := b.step()
		f.must("Poll", err)
		if moved {
			moves++
		}
	}
	if moves > 10 {
		f.Errorf("%d of 100 polls of an idle connection reported that bytes moved", moves)
	}
}

// checkWaking bounces messages between two drivers that sleep whenever they can.
// One lost wake-up hangs it.
func checkWaking(f *fixture) {
	a, b := f.pair()
	lengths := append(f.mixedLengths(f.Messages/2), f.Large)
	driver := func(e, other *end) func() error {
		return func() error {
			for i, length := range lengths {
				if (i%3 == 0) != (e == a) {
					r := e.recv(length)
					if err := errors.Join(e.sleepUntilDone(), r.verify(i, length)); err != nil {
						return err
					}
					continue
				}
				// Most sends race with the receiver's going to sleep; these come after it.
				if i%64 == 5 || i == len(lengths)-1 {
					if err := other.awaitIdle(int64(i + 1)); err != nil {
						return fmt.Errorf("the receiver of message %d never slept: %w", i, err)
					}
				}
				e.send(i, length)
				if err := e.sleepUntilDone(); err != nil {
					return fmt.Errorf("send %d, of %d bytes: %w", i, length, err)
				}
			}
			return nil
		}
	}
	f.concurrently("two sleeping drivers", driver(a, b), driver(b, a))
}

func checkSleeping(f *fixture) {
	a, b := f.pair()
	r := b.recv(8)
	_, err := b.sleep(0)
	f.must("Arm", err)
	a.send(0, 8) // This makes a descriptor ready, which must not stay so.
	f.finish("a message", a, b)
	f.must("a message", r.verify(0, 8))

	// Neither a send nor a receive can go on, and a has not asked for b's message.
	a.send(1, f.Large)
	f.pollBriefly(a)
	b.send(2, 8)
	f.finish("a short send", b)
	f.staysAsleep("a send that waits for its receive", a)
	_, b = f.pair()
	b.recv(8)
	f.staysAsleep("a receive that waits for its send", b)
}

func (f *fixture) staysAsleep(what string, e *end) {
	f.Helper()
	const tolerated = 200
	for range tolerated {
		woken, err := e.sleep(f.Settle)
		f.must(what, err)
		if open, _ := e.busy(); !woken || !open {
			return
		}
	}
	f.Errorf("%s woke its driver %d times in a row, which burns a core", what, tolerated)
}

func checkAllocations(f *fixture) { f.countAllocations(nil, nil) }

func (f *fixture) allocationLengths() []int {
	return []int{8, transport.EagerLimit, min(f.Large, 300_000)}
}

func (f *fixture) countAllocations(from, to *gpuArena) {
	if raceDetector {
		f.Skip("the race detector makes sync.Pool drop its items")
	}
	a, b := f.pair()
	watch := make([]transport.Watch, 0, 256)
	for _, length := range f.allocationLengths() {
		send, recv := from.request(length), to.request(length)
		var err error
		exchange := func() {
			send.Done, recv.Done = false, false
			b.Recv(&recv.Request)
			b.Arm(watch)
			a.Send(&send.Request)
			var backoff wait.Backoff
			for deadline := time.Now().Add(f.Timeout); err == nil && (!send.Done || !recv.Done); backoff.Idle() {
				if !send.Done {
					_, err = a.Poll()
				}
				if !recv.Done && err == nil {
					_, err = b.Poll()
				}
				if time.Now().After(deadline) {
					err = errHung
				}
			}
		}
		runs := max(f.Messages/20, 10)
		for range runs {
			exchange()
		}
		allocs := testing.AllocsPerRun(runs, exchange)
		f.must("a reused request", err)
		if allocs > 0 {
			f.Errorf("a message of %d bytes costs %v allocations", length, allocs)
		}
	}
}
