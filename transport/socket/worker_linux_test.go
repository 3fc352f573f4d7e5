package socket

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

// withLanes makes a connection's lanes in Connect, so that its first long message is shared.
type withLanes struct{ transport.Transport }

type endpointWithLanes struct{ transport.Endpoint }

func (withLanes) Confidential() bool { return true }

func (t withLanes) Open(ctx context.Context, env transport.Env) (transport.Endpoint, error) {
	e, err := t.Transport.Open(ctx, env)
	return endpointWithLanes{e}, err
}

func (e endpointWithLanes) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	made, err := e.Endpoint.Connect(ctx, link)
	if err != nil {
		return nil, err
	}
	c := made.(*conn)
	return c, wait.Until(ctx, func() (bool, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.wantLanes()
		ready := c.sharing.ready() != nil
		c.checkSession()
		return ready, c.err
	})
}

func pairWithLanes(t *testing.T, workers int) (a, b *conn) {
	t.Helper()
	x, y := transporttest.Pair(t, withLanes{New(Options{Workers: workers})}, transporttest.Options{})
	return x.(*conn), y.(*conn)
}

// sharedMessages counts those that c has sent and received by its lanes.
func sharedMessages(c *conn) (sent, received int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sharing.sends.tail, c.sharing.receives.tail
}

func transfer(t *testing.T, from, to *conn, data []byte) {
	t.Helper()
	r := &transport.Request{Buf: data}
	sent := make(chan error, 1)
	go func() {
		from.Send(r)
		sent <- finish(from, r)
	}()
	mustRecv(t, to, data)
	if err := <-sent; err != nil {
		t.Fatal(err)
	}
}

func TestConformanceWithWorkers(t *testing.T) {
	t.Run("plain", func(t *testing.T) {
		transporttest.Run(t, withLanes{New(Options{Workers: 3})}, transporttest.Options{Large: 4 << 20, Messages: 200})
	})
	t.Run("encrypted", func(t *testing.T) {
		transporttest.Run(t, withLanes{New(Options{Workers: 2, CheckFirst: true})},
			transporttest.Options{Env: envFor(t, encrypted), Large: 2 << 20, Messages: 100})
	})
}

func TestLanesAreMadeForLongMessagesOnly(t *testing.T) {
	for name, dialler := range map[string]bool{"the dialler sends": true, "the listener sends": false} {
		t.Run(name, func(t *testing.T) {
			x, y := transporttest.Pair(t, New(Options{Workers: 4}), transporttest.Options{Peer: New(Options{Workers: 3})})
			from, to := x.(*conn), y.(*conn)
			if from.dials != dialler {
				from, to = to, from
			}
			transfer(t, from, to, pattern(1, 2*minChunk-1))
			if from.sharing.asked || to.sharing.asked {
				t.Fatal("a message of one chunk had lanes made")
			}
			long := pattern(2, 4*minChunk+1)
			for start := time.Now(); ; {
				transfer(t, from, to, long)
				if _, received := sharedMessages(to); received > 0 {
					break
				}
				if time.Since(start) > hung {
					t.Fatal("no message was shared")
				}
			}
			if len(from.sharing.ready()) != 3 {
				t.Errorf("%d lanes, where the ends can spare 4 and 3", len(from.sharing.ready()))
			}
		})
	}
}

func TestMoreMessagesThanCanBeShared(t *testing.T) {
	a, b := pairWithLanes(t, 3)
	const messages = 3 * maxShared
	data := pattern(1, 3*minChunk+messages)
	var sends, receives []*transport.Request
	for i := range messages {
		sends = append(sends, &transport.Request{Buf: data[i:][:[]int{2 * minChunk, 3 * minChunk, 2 * minChunk, 9}[i%4]], Tag: uint64(i)})
		receives = append(receives, &transport.Request{Buf: make([]byte, len(data))})
		a.Send(sends[i])
		b.Recv(receives[i])
	}
	var errs [2]error
	testrank.Each(2, func(i int) { errs[i] = finish([]*conn{a, b}[i], [][]*transport.Request{sends, receives}[i]...) })
	if err := errors.Join(errs[:]...); err != nil {
		t.Fatal(err)
	}
	for i, r := range receives {
		if r.Tag != uint64(i) || !bytes.Equal(r.Buf[:r.N], sends[i].Buf) {
			t.Fatalf("message %d is wrong", i)
		}
	}
	if sent, _ := sharedMessages(a); sent != messages/4*3 {
		t.Errorf("%d of %d messages were shared", sent, messages)
	}
}

func TestResetsOfLanesAreInvisible(t *testing.T) {
	const resets = 60
	a, b := pairWithLanes(t, 2)
	all := []*conn{a, b}
	for _, l := range append(a.sharing.ready(), b.sharing.ready()...) {
		all = append(all, l.conn)
	}
	results := make(chan error, 2)
	for me, c := range all[:2] {
		go func() { results <- exchangeBatches(c, uint64(me), func() bool { return reconnects(c) >= resets }) }()
	}
	random := rand.New(rand.NewPCG(1, 2))
	for ended := 0; ended < 2; {
		select {
		case err := <-results:
			ended++
			if err != nil {
				t.Error(err)
			}
		case <-time.After(time.Duration(random.IntN(8000)) * time.Microsecond):
			all[random.IntN(len(all))].resetStream(random.IntN(16))
		}
	}
	if sent, received := sharedMessages(a); sent+received == 0 {
		t.Error("no message was shared")
	}
}

func TestASharedSendFinishesThoughItsReceiverClosesAtOnce(t *testing.T) {
	a, b := pairWithLanes(t, 2)
	long := &transport.Request{Buf: pattern(1, 2*minChunk)}
	a.Send(long)
	mustRecv(t, b, long.Buf)
	mustSend(t, b, pattern(2, 10))
	closed := make(chan error, 1)
	go func() { closed <- b.Close(t.Context()) }()
	_ = wait.Until(t.Context(), func() (bool, error) { // only now does the sender look
		b.mu.Lock()
		defer b.mu.Unlock()
		return b.closing, nil
	})
	if err := errors.Join(finish(a, long), <-closed); err != nil {
		t.Fatal(err)
	}
	mustRecv(t, a, pattern(2, 10))
	again := &transport.Request{Buf: long.Buf}
	a.Send(again)
	if err := finish(a, again); !errors.Is(err, errPeerClosed) {
		t.Errorf("a send to a closed peer gave %v", err)
	}
}

func TestAWorkerReportsAnUnmappedBuffer(t *testing.T) {
	x, _ := transporttest.Pair(t, withLanes{New(Options{Workers: 2})}, transporttest.Options{Env: envFor(t, encrypted)})
	unreadable, err := unix.Mmap(-1, 0, 2*minChunk, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Munmap(unreadable) //nolint:errcheck // it cannot fail on a whole mapping
	r := &transport.Request{Buf: unreadable}
	x.Send(r)
	if err := finish(x, r); !errors.Is(err, errPanic) {
		t.Errorf("it gave %v", err)
	}
}

func TestIdleWorkersPark(t *testing.T) {
	a, b := pairWithLanes(t, 2)
	transfer(t, a, b, pattern(1, 2*minChunk))
	a.Send(&transport.Request{Buf: pattern(1, 2*minChunk)}) // which nobody receives
	ctx, cancel := context.WithTimeout(t.Context(), hung)
	defer cancel()
	for _, l := range append(a.sharing.ready(), b.sharing.ready()...) {
		if err := wait.Until(ctx, func() (bool, error) { return l.worker.Asleep(), nil }); err != nil {
			t.Fatal(err)
		}
	}
}

// counting adds one to each byte, and has the first chunk wait until another has begun.
type counting struct {
	bytes  []byte
	chunks atomic.Int32
	lane   *lane
}

func (w *counting) Do(_, from, to int) {
	for w.chunks.Add(1); w.chunks.Load() < 2; {
		w.lane.worker.Wake() // on a busy machine, Share leaves it asleep
		time.Sleep(time.Millisecond)
	}
	for i := from; i < to; i++ {
		w.bytes[i]++
	}
}

func TestWorkersShareAComputation(t *testing.T) {
	a, _ := pairWithLanes(t, 3)
	for _, size := range []int{2 * minChunk, 3*minChunk - 1, 7*minChunk + 5} {
		w := &counting{bytes: make([]byte, size), lane: a.sharing.ready()[0]}
		a.Share(w, size)
		if ones := bytes.Count(w.bytes, []byte{1}); ones != size {
			t.Errorf("%d bytes of %d were computed once", ones, size)
		}
	}
}

func TestShortSharedMessagesSpreadOverTheWorkers(t *testing.T) {
	a, b := pairWithLanes(t, 4)
	data := pattern(1, 2*minChunk)
	sends := []*transport.Request{{Buf: data}, {Buf: data}, {Buf: data}, {Buf: data}}
	for _, r := range sends {
		a.Send(r)
	}
	for i, l := range a.sharing.ready() {
		if open := l.open.Load(); open != 2 {
			t.Errorf("lane %d has %d of the 8 chunks", i, open)
		}
	}
	for range sends {
		mustRecv(t, b, data)
	}
	if err := finish(a, sends...); err != nil {
		t.Fatal(err)
	}
}

func TestLongMessagesGoOnWithoutLanes(t *testing.T) {
	a, b := pair(t, Options{Workers: 2})
	a.e.workers.Close()
	b.e.workers.Close()
	for stopped := false; !stopped; {
		transfer(t, a, b, pattern(1, 2*minChunk))
		a.mu.Lock()
		stopped = a.sharing.stopped
		a.mu.Unlock()
	}
	transfer(t, b, a, pattern(2, 2*minChunk))
	if sent, received := sharedMessages(a); sent+received > 0 {
		t.Error("a message was shared")
	}
}

// A notice is never acknowledged by itself, and a short send is Done only after those before it.
func TestSharedSendsFinishThoughTheirReceiverExitsAtOnce(t *testing.T) {
	a, b := pairWithLanes(t, 2)
	sends := []*transport.Request{{Buf: pattern(1, 2*minChunk)}, {Buf: pattern(2, 10)}}
	for _, r := range sends {
		a.Send(r)
	}
	for _, r := range sends {
		mustRecv(t, b, r.Buf)
	}
	b.release()
	a.Arm(nil) // so that the first poll meets the end of the session
	if err := finish(a, sends...); err != nil {
		t.Fatal(err)
	}
}
