//go:build linux && !nodlopen

package ib

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

// withFallback connects two hosts that have rails and one more transport.
func withFallback(t *testing.T, f *fabric, rails int, place func([]transport.Device), seed uint64) (a, b *rank) {
	t.Helper()
	s := f.rails(Options{}, rails)
	s.fallback = faultconn.New(faultconn.Options{Name: "next", Seed: seed})
	s.place = place
	return s.connect(t)
}

func TestTrafficMovesAndReturns(t *testing.T) {
	for name, c := range map[string]struct {
		rails int
		place func([]transport.Device)
		port  string
		link  int32
		using string
	}{
		"to the other rail":         {2, nil, "b0", linkCut, `using="a1 to b1"`},
		"to a port that stands by":  {2, firstIsNear, "a0", linkDown, `using="a1 to b0"`},
		"to the fallback":           {1, nil, "b0", linkDown, "fallback"},
		"to the fallback, silently": {1, nil, "a0", linkCut, "fallback"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, "NEW", 1)
			a, b := withFallback(t, f, c.rails, c.place, 0)
			must(t, exchange(a, b, 8, 1<<20))
			f.set(c.port, c.link)
			untilLogged(t, a, b, "lost an RDMA path")
			must(t, exchange(a, b, 0, 8, 3<<20, 40_000))
			mentions(t, a.log, "WARN", `peer="rank 1"`, c.using)
			f.set(c.port, linkUp)
			untilLogged(t, a, b, "is back")
			untilCarried(t, a, b, "a0")
			var reconnects uint64
			for _, traffic := range a.traffic() {
				reconnects += traffic.Reconnects
			}
			if reconnects < 2 {
				t.Errorf("%d reconnections", reconnects)
			}
		})
	}
}

func TestConnectionMadeDuringAnOutageMovesToRDMA(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	a, b := withFallback(t, f, 1, nil, 0)
	f.set("b0", linkDown)
	untilLogged(t, a, b, "lost an RDMA path")
	must(t, join(t, a, b))
	must(t, exchange(a, b, 8, 1<<20))
	mentions(t, a.log, "not every near RDMA port")
	f.set("b0", linkUp)
	untilCarried(t, a, b, "a0")
}

func TestRailThatIsSilentAtFirstJoinsLater(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	s := f.rails(Options{}, 2)
	f.set("b0", linkCut)
	a, b := s.connect(t)
	must(t, exchange(a, b, 8, 1<<20))
	mentions(t, a.log, "not every near RDMA port", `using="a1 to b1"`)
	f.set("b0", linkUp)
	untilCarried(t, a, b, "a0")
}

// The sender never calls again, so the repair must happen without it.
func TestFinishedSendSurvivesItsRail(t *testing.T) {
	for _, closes := range []bool{false, true} {
		t.Run(fmt.Sprint("closes=", closes), func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			a, b := withFallback(t, f, 1, nil, 0)
			f.set("a0", linkCut)
			for number := range 3 {
				send := &transport.Request{Buf: bytes.Clone(content(number, 1000)), Tag: uint64(number)}
				a.Send(send)
				must(t, await(a, send))
				clear(send.Buf)
			}
			if closes {
				must(t, a.Close(t.Context()))
			}
			for number := range 3 {
				recv := &transport.Request{Buf: make([]byte, 1000)}
				b.Recv(recv)
				must(t, await(b, recv))
				must(t, verify(recv, number, 1000))
			}
		})
	}
}

func TestNothingIsLostOrDoubledWhileRailsFlap(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			f := newFabric(t, "NEW", uint32(seed))
			a, b := withFallback(t, f, 1+int(seed/2), nil, seed)
			a.register(t, noise()[:300_000])
			var stop atomic.Bool
			must(t, together(func() error {
				defer stop.Store(true)
				random := rand.New(rand.NewPCG(seed, 1))
				for range 150 {
					port := fmt.Sprintf("%c%d", "ab"[random.IntN(2)], random.IntN(len(f.ports)/2))
					f.set(port, linkDown)
					time.Sleep(time.Duration(random.IntN(4000)) * time.Microsecond)
					f.set(port, linkUp)
					time.Sleep(time.Duration(random.IntN(4000)) * time.Microsecond)
				}
				return nil
			}, func() error {
				random := rand.New(rand.NewPCG(seed, 2))
				for !stop.Load() {
					lengths := make([]int, 1+random.IntN(60))
					for i := range lengths {
						lengths[i] = random.IntN(1 << random.IntN(21))
					}
					if err := exchange(a, b, lengths...); err != nil {
						return err
					}
				}
				return nil
			}))
			mentions(t, a.log, "lost an RDMA path")
			t.Log(strings.Count(a.log.String(), "using="), "changes of path")
		})
	}
}

func TestLastPathLostIsAnErrorAtBothEnds(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for repairTimeout to pass")
	}
	f := newFabric(t, "NEW", 0)
	a, b := f.rails(Options{}, 1).connect(t)
	f.set("b0", linkCut)
	err := oneWay(a, b, content(0, 1<<20), make([]byte, 1<<20))
	mentions(t, err, "connection to rank 1", "connection to rank 0", "a0 to b0", "retry counter exceeded", "status 12")
}

func TestFailedCompletionFailsTheCall(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	a, b := withFallback(t, f, 1, nil, 0)
	send, recv := &transport.Request{Buf: content(0, 1<<20)}, &transport.Request{Buf: make([]byte, 1<<20)}
	pin, err := b.registry.Endpoint("ib").(transport.Registrar).Register(recv.Buf)
	must(t, err)
	b.Recv(recv)
	func() {
		// Keep the sender from serving the grant until the adapter has lost the key.
		sender := a.Conn.(*conn)
		a.Send(send)
		sender.mu.Lock()
		defer sender.mu.Unlock()
		_, err := b.Poll()
		must(t, err)
		must(t, pin.(*registration).unpin())
	}()
	mentions(t, await(a, send), "rank 1", "a0 to b0", "buffer is not, or no longer, registered", "status 10")
	mentions(t, await(b, recv), "rank 0", "status 10")
	if send.Done || recv.Done {
		t.Error("a buffer was handed back as a result")
	}
}

func TestWithoutTheSideStream(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	a, b := withFallback(t, f, 1, nil, 0)
	a.side.Close()
	must(t, exchange(a, b, 8, 1<<20))

	// A peer that dies sends no close message, and a receive alone would never fail.
	recv := new(transport.Request)
	b.Recv(recv)
	must(t, a.Close(t.Context()))
	mentions(t, await(b, recv), "rank 0", "retry counter exceeded", "side stream")
}

func TestCloseKeepsTryingUntilItsContextEnds(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for repairTimeout to pass")
	}
	f := newFabric(t, "NEW", 0)
	s := f.rails(Options{}, 1)
	patient, b := s.connect(t)
	hasty, _ := s.connect(t)
	f.set("a0", linkCut)
	for _, a := range []*rank{patient, hasty} {
		send := &transport.Request{Buf: content(0, 1000)}
		a.Send(send)
		must(t, await(a, send))
	}
	closed := make(chan error, 1)
	go func() { closed <- patient.Close(t.Context()) }()
	ctx, cancel := context.WithTimeout(t.Context(), repairTimeout+time.Second)
	defer cancel()
	mentions(t, hasty.Close(ctx), "rank 1 may not have arrived", "deadline exceeded")

	f.set("a0", linkUp)
	must(t, <-closed)
	recv := &transport.Request{Buf: make([]byte, 1000)}
	b.Recv(recv)
	must(t, await(b, recv))
	must(t, verify(recv, 0, 1000))
}

func TestCloseReportsASendThatIsLost(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	a, _ := f.rails(Options{}, 1).connect(t)
	a.side.Close()
	sender := a.Conn.(*conn)
	sender.cancel() // or it could find the fault before the send
	<-sender.supervised
	f.set("b0", linkDown)
	send := &transport.Request{Buf: content(0, 1000)}
	a.Send(send)
	if !send.Done {
		t.Fatal("a short send did not finish at once")
	}
	sender.supervised = make(chan struct{})
	go sender.supervise(t.Context())
	mentions(t, a.Close(t.Context()), "rank 1 may not have arrived", "side stream")
}
