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
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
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
	devices  []transport.Device // for its next link
	messages int                // numbers used so far
}

// setup says what two ranks have.
type setup struct {
	a, b     transport.Transport // each one's "ib"
	fallback transport.Transport // that both have, unless nil
	place    func([]transport.Device)

	peerTimeout time.Duration
}

func (s setup) connect(tb testing.TB) (a, b *rank) {
	tb.Helper()
	a, b = s.open(tb, s.a), s.open(tb, s.b)
	must(tb, join(tb, a, b))
	return a, b
}

func (s setup) open(tb testing.TB, ib transport.Transport) *rank {
	tb.Helper()
	transports := []transport.Transport{ib}
	if s.fallback != nil {
		transports = append(transports, s.fallback)
	}
	r := &rank{log: new(testenv.Log)}
	var err error
	r.registry, err = transport.Open(tb.Context(), transport.Env{Log: r.log.Logger(), Place: s.place, Loopback: true, PeerTimeout: s.peerTimeout}, transports, nil)
	must(tb, err)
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
			conn, choice, err := r.registry.Connect(ctx, transport.Link{Side: r.side, First: r == a, Peer: peer, SameHost: true, Devices: r.devices})
			r.Conn, r.choice = conn, choice
			side := r.side
			tb.Cleanup(func() {
				if err == nil {
					_ = conn.Close(wait.Ended) // its peer may be gone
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
	testrank.Each(len(tasks), func(i int) { errs[i] = tasks[i]() })
	return errors.Join(errs...)
}

func (r *rank) register(tb testing.TB, buf []byte) (release func() error) {
	tb.Helper()
	pin, err := r.registry.Endpoint("ib").(transport.Registrar).Register(buf)
	must(tb, err)
	return pin.Close
}

func (r *rank) traffic() map[string]transport.Traffic {
	byDevice := map[string]transport.Traffic{}
	for _, t := range r.Conn.(transport.Meter).Traffic() {
		byDevice[t.Device] = t
	}
	return byDevice
}

// await drives conn as the engine does, and sleeps at once, with no timer to
// cover for a lost wake-up.
func await(conn transport.Conn, requests ...*transport.Request) error {
	parker, err := wait.New()
	if err != nil {
		return err
	}
	defer parker.Close()
	var watch []transport.Watch
	var armed, wakes bool
	for deadline := time.Now().Add(hung); slices.ContainsFunc(requests, func(r *transport.Request) bool { return !r.Done }); {
		moved, err := conn.Poll()
		switch {
		case err != nil:
			return err
		case time.Now().After(deadline):
			return errors.New("hung, or slept through a wake-up")
		case moved:
		case !armed:
			watch, wakes = conn.Arm(watch[:0])
		case wakes:
			parker.Sleep(watch, hung)
		default:
			time.Sleep(wait.ShortestNap)
		}
		armed = !moved && !armed
	}
	return nil
}

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 10<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// content is different for each message, and is no caller's to change.
func content(number, length int) []byte { return noise()[number*61%4096:][:length] }

// exchange sends numbered messages of given lengths in both directions at once.
func exchange(a, b *rank, lengths ...int) error {
	first := a.messages
	a.messages += 2 * len(lengths)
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
			if err := await(r, requests...); err != nil {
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
	return together(talk(a, 0), talk(b, 1))
}

func verify(r *transport.Request, number, length int) error {
	if r.Tag != uint64(number) || r.N != length || !bytes.Equal(r.Buf[:length], content(number, length)) {
		return fmt.Errorf("message %d of %d bytes came as number %d of %d bytes, or with wrong data", number, length, r.Tag, r.N)
	}
	return nil
}

// exchangeUntil keeps up the traffic until done says so.
func exchangeUntil(tb testing.TB, a, b *rank, what string, done func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(hung); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("never saw %s", what)
		}
		must(tb, exchange(a, b, 8, 200_000, 3000))
	}
}

// untilLogged keeps up the traffic until a's log has the text.
func untilLogged(tb testing.TB, a, b *rank, text string) {
	tb.Helper()
	exchangeUntil(tb, a, b, text, func() bool { return strings.Contains(a.log.String(), text) })
}

// untilCarried keeps up the traffic until a sends more over that device.
func untilCarried(tb testing.TB, a, b *rank, device string) {
	tb.Helper()
	before := a.traffic()[device].Sent
	exchangeUntil(tb, a, b, "traffic on "+device, func() bool { return a.traffic()[device].Sent > before })
}

// oneWay moves a message between buffers that the caller has made.
func oneWay(a, b *rank, src, dst []byte) error {
	send, recv := &transport.Request{Buf: src}, &transport.Request{Buf: dst}
	a.Send(send)
	b.Recv(recv)
	if err := together(func() error { return await(a, send) }, func() error { return await(b, recv) }); err != nil {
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
