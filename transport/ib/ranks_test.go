//go:build linux && !nodlopen

package ib

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/transport"
)

const hung = time.Minute

// rank is a registry with one connection.
type rank struct {
	transport.Conn
	registry *transport.Registry
	choice   transport.Choice
	log      *testenv.Log
	side     net.Conn
}

// setup says what two ranks have. The first transport of each list is "ib".
type setup struct {
	a, b  []transport.Transport
	place func([]transport.Device)
}

func has(transports ...transport.Transport) []transport.Transport { return transports }

func (s setup) connect(tb testing.TB) (a, b *rank) {
	tb.Helper()
	a, b, err := s.try(tb)
	if err != nil {
		tb.Fatal(err)
	}
	return a, b
}

func (s setup) try(tb testing.TB) (a, b *rank, err error) {
	tb.Helper()
	a, b = openRank(tb, s.a, s.place), openRank(tb, s.b, s.place)
	return a, b, join(tb, a, b)
}

func openRank(tb testing.TB, transports []transport.Transport, place func([]transport.Device)) *rank {
	tb.Helper()
	r := &rank{log: new(testenv.Log)}
	var err error
	r.registry, err = transport.Open(tb.Context(), transport.Env{Log: r.log.Logger(), Place: place, Loopback: true}, transports, nil)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := r.registry.Close(); err != nil {
			tb.Error(err)
		}
		if tb.Failed() {
			tb.Logf("log:\n%s", r.log)
		}
	})
	return r
}

// join gives a and b a new connection.
func join(tb testing.TB, a, b *rank) error {
	ctx, cancel := context.WithTimeout(tb.Context(), hung)
	defer cancel()
	a.side, b.side = net.Pipe()
	connect := func(r *rank, peer string) func() error {
		return func() error {
			conn, choice, err := r.registry.Connect(ctx, transport.Link{Side: r.side, First: r == a, Peer: peer, SameHost: true})
			r.Conn, r.choice = conn, choice
			side := r.side
			tb.Cleanup(func() {
				if err == nil {
					_ = conn.Close(expired()) // its peer may be gone
				}
				side.Close()
			})
			return err
		}
	}
	return together(connect(a, "rank 1"), connect(b, "rank 0"))
}

func together(tasks ...func() error) error {
	errs := make([]error, len(tasks))
	var wg sync.WaitGroup
	for i, task := range tasks {
		wg.Go(func() { errs[i] = task() })
	}
	wg.Wait()
	return errors.Join(errs...)
}

func (r *rank) register(tb testing.TB, buf []byte) (release func() error) {
	tb.Helper()
	pin, err := r.registry.Endpoint("ib").(transport.Registrar).Register(buf)
	if err != nil {
		tb.Fatal(err)
	}
	return pin.Close
}

func (r *rank) traffic() map[string]transport.Traffic {
	byDevice := map[string]transport.Traffic{}
	for _, t := range r.Conn.(transport.Meter).Traffic() {
		byDevice[t.Device] = t
	}
	return byDevice
}

// wait drives conn as the engine does, and sleeps at once, with no timer to
// cover for a lost wake-up.
func wait(conn transport.Conn, requests ...*transport.Request) error {
	deadline := time.Now().Add(hung)
	var watch []transport.Watch
	armed, ok := false, false
	for slices.ContainsFunc(requests, func(r *transport.Request) bool { return !r.Done }) {
		moved, err := conn.Poll()
		switch {
		case err != nil:
			return err
		case time.Now().After(deadline):
			return errors.New("hung")
		case moved:
			armed = false
		case !armed:
			watch, ok = conn.Arm(watch[:0])
			armed = true
		default:
			armed = false
			sleep(watch, ok)
		}
	}
	if time.Now().After(deadline) {
		return errors.New("slept through the news")
	}
	return nil
}

func sleep(watch []transport.Watch, ok bool) {
	if !ok {
		time.Sleep(50 * time.Microsecond)
		return
	}
	fds := make([]unix.PollFd, len(watch))
	for i, w := range watch {
		fds[i] = unix.PollFd{Fd: int32(w.FD), Events: unix.POLLIN}
		if w.Write {
			fds[i].Events |= unix.POLLOUT
		}
	}
	_, _ = unix.Poll(fds, int(hung.Milliseconds())) // an interruption is one more turn of the loop
}

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 10<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// content is different for each message, and is no caller's to change.
func content(number, length int) []byte { return noise()[number*61%4096:][:length] }

// talker sends numbered messages of given lengths in both directions at once.
type talker struct {
	a, b   *rank
	number int
}

func (t *talker) exchange(lengths ...int) error {
	first := t.number
	t.number += 2 * len(lengths)
	talk := func(r *rank, mine int) func() error {
		return func() error {
			var requests []*transport.Request
			for i, length := range lengths {
				number := first + 2*i + mine
				send := &transport.Request{Buf: content(number, length), Tag: uint64(number)}
				recv := &transport.Request{Buf: make([]byte, length)}
				r.Send(send)
				r.Recv(recv)
				requests = append(requests, recv, send)
			}
			if err := wait(r, requests...); err != nil {
				return err
			}
			for i, length := range lengths {
				if err := verify(requests[2*i], first+2*i+1-mine, length); err != nil {
					return err
				}
			}
			return nil
		}
	}
	return together(talk(t.a, 0), talk(t.b, 1))
}

func verify(r *transport.Request, number, length int) error {
	if r.Tag != uint64(number) || r.N != length || !bytes.Equal(r.Buf[:length], content(number, length)) {
		return fmt.Errorf("message %d of %d bytes came as number %d of %d bytes, or with wrong data", number, length, r.Tag, r.N)
	}
	return nil
}

// until keeps up the traffic until done says so.
func (t *talker) until(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(hung); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("never saw %s", what)
		}
		must(tb, t.exchange(8, 200_000, 3000))
	}
}

// untilCarried keeps up the traffic until a sends more over that device.
func (t *talker) untilCarried(tb testing.TB, device string) {
	tb.Helper()
	before := t.a.traffic()[device].Sent
	t.until(tb, "traffic on "+device, func() bool { return t.a.traffic()[device].Sent > before })
}

// oneWay moves a message between buffers that the caller has made.
func oneWay(a, b *rank, src, dst []byte) error {
	send, recv := &transport.Request{Buf: src}, &transport.Request{Buf: dst}
	a.Send(send)
	b.Recv(recv)
	if err := together(func() error { return wait(a, send) }, func() error { return wait(b, recv) }); err != nil {
		return err
	}
	if !bytes.Equal(src, dst) {
		return errors.New("wrong data")
	}
	return nil
}

// firstIsNear leaves every port but the first standing by.
func firstIsNear(devices []transport.Device) {
	for i := range devices {
		devices[i].PathGBs, devices[i].Near = devices[i].GBs, i == 0
	}
}
