package socket

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

const hung = 60 * time.Second

func pair(tb testing.TB, opts Options) (a, b *conn) {
	tb.Helper()
	x, y := transporttest.Pair(tb, New(opts), transporttest.Options{})
	return x.(*conn), y.(*conn)
}

// finish polls until the requests are Done.
func finish(c transport.Conn, requests ...*transport.Request) error {
	ctx, cancel := context.WithTimeout(context.Background(), hung)
	defer cancel()
	for _, r := range requests {
		if err := wait.Finish(ctx, c, r); err != nil {
			return err
		}
	}
	return nil
}

func mustSend(t *testing.T, c transport.Conn, data []byte) {
	t.Helper()
	r := &transport.Request{Buf: data}
	c.Send(r)
	if err := finish(c, r); err != nil {
		t.Fatal(err)
	}
}

func mustRecv(t *testing.T, c transport.Conn, want []byte) {
	t.Helper()
	r := &transport.Request{Buf: make([]byte, len(want))}
	c.Recv(r)
	if err := finish(c, r); err != nil || r.N != len(want) || !bytes.Equal(r.Buf, want) {
		t.Fatalf("a message of %d bytes arrived wrong, with %d: %v", len(want), r.N, err)
	}
}

// resetStream resets one stream behind the connection's back.
func (c *conn) resetStream(stream int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != nil {
		fds := c.session.fds
		reset(fds[stream%len(fds)])
	}
}

func reconnects(c *conn) (n uint64) {
	for _, t := range c.Traffic() {
		n += t.Reconnects
	}
	return n
}

// exchangeBatches exchanges batches of seeded messages until either end has had enough.
func exchangeBatches(c transport.Conn, me uint64, enough func() bool) error {
	sizes := []int{0, 1, 1000, transport.EagerLimit, 50_000, copyLimit, copyLimit + 1, 700_001, 5<<20 + 3}
	source := pattern(7, 6<<20)
	const batch, last = 4, 1
	var out, in [batch][]byte
	for i := range batch {
		out[i], in[i] = make([]byte, len(source)), make([]byte, len(source))
	}
	message := func(from uint64, n int) []byte {
		random := rand.New(rand.NewPCG(from, uint64(n)))
		return source[random.IntN(1<<19):][:sizes[random.IntN(1+random.IntN(len(sizes)))]]
	}
	for n := 0; ; n += batch {
		var tag uint64
		if enough() {
			tag = last
		}
		var requests []*transport.Request
		for i := range batch {
			recv := &transport.Request{Buf: in[i]}
			send := &transport.Request{Buf: append(out[i][:0], message(me, n+i)...), Tag: tag}
			c.Recv(recv)
			c.Send(send)
			requests = append(requests, recv, send)
		}
		if err := finish(c, requests...); err != nil {
			return fmt.Errorf("batch from %d: %w", n, err)
		}
		for i := range batch {
			clear(requests[2*i+1].Buf) // it is the caller's again
			if r := requests[2*i]; !bytes.Equal(r.Buf[:r.N], message(1-me, n+i)) {
				return fmt.Errorf("message %d is wrong", n+i)
			}
		}
		if tag == last || requests[0].Tag == last {
			return nil
		}
	}
}

func TestResetsAreInvisible(t *testing.T) {
	resets := uint64(150)
	if testing.Short() {
		resets = 20
	}
	for name, opts := range layouts {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, opts)
			results := make(chan error, 2)
			for me, c := range []*conn{a, b} {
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
					[]*conn{a, b}[random.IntN(2)].resetStream(random.IntN(16))
				}
			}
		})
	}
}

// eachWay runs a test with the dialler as a, and again with the listener as a.
func eachWay(t *testing.T, test func(t *testing.T, a, b *conn)) {
	t.Run("dialler", func(t *testing.T) { a, b := pair(t, Options{}); test(t, a, b) })
	t.Run("listener", func(t *testing.T) { a, b := pair(t, Options{}); test(t, b, a) })
}

// dropSession loses what is on its way to c.
func (c *conn) dropSession() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handleError(errors.New("lost by the test"))
}

func TestDoneSendsAreResentWithNoFurtherCall(t *testing.T) {
	eachWay(t, func(t *testing.T, a, b *conn) {
		buf := make([]byte, 30_000)
		for i := range uint64(8) {
			copy(buf, pattern(i, len(buf)))
			mustSend(t, a, buf)
		}
		b.dropSession()
		for i := range uint64(8) {
			mustRecv(t, b, pattern(i, len(buf)))
		}
	})
}

func TestCloseDeliversAcrossAReset(t *testing.T) {
	eachWay(t, func(t *testing.T, a, b *conn) {
		mustSend(t, a, pattern(1, 100))
		b.dropSession()
		if err := a.Close(t.Context()); err != nil {
			t.Fatal(err)
		}
		b.check() // as b's watcher would, which sees the streams end
		mustRecv(t, b, pattern(1, 100))
		r := &transport.Request{}
		b.Recv(r)
		if err := finish(b, r); !errors.Is(err, errPeerClosed) {
			t.Errorf("got %v, want %v", err, errPeerClosed)
		}
	})
}

// kill ends c as the death of its process would.
func (c *conn) kill(t *testing.T) {
	t.Helper()
	if err := c.e.Close(); err != nil {
		t.Fatal(err)
	}
}

func TestADeadPeerFailsOnlyACloseWithUnreadSends(t *testing.T) {
	for _, read := range []bool{true, false} {
		eachWay(t, func(t *testing.T, a, b *conn) {
			mustSend(t, a, pattern(1, 10))
			if read {
				mustRecv(t, b, pattern(1, 10))
			}
			b.kill(t)
			a.Recv(&transport.Request{})
			ctx, cancel := context.WithTimeout(t.Context(), hung)
			defer cancel()
			err := wait.Until(ctx, func() (refused bool, _ error) {
				a.mu.Lock()
				refused = !a.refusedSince.IsZero()
				a.mu.Unlock()
				_, err := a.Poll()
				return refused, err
			})
			if err != nil {
				t.Fatal(err)
			}
			if err := a.Close(ctx); (err == nil) != read || ctx.Err() != nil {
				t.Errorf("the peer read the message: %v; Close returned %v", read, err)
			}
		})
	}
}

func TestPeerTimeoutFailsADeadPeer(t *testing.T) {
	t.Parallel()
	for _, survivor := range []int{0, 1} {
		a, b := pair(t, Options{PeerTimeout: time.Hour})
		ends := []*conn{a, b}
		ends[1-survivor].kill(t)
		r := &transport.Request{}
		ends[survivor].Recv(r)
		if _, ok := errors.AsType[dialError](finish(ends[survivor], r)); !ok {
			t.Errorf("end %d did not report the refused dials", survivor)
		}
	}
}

func TestAResetWakesASleepingDriver(t *testing.T) {
	eachWay(t, func(t *testing.T, a, b *conn) {
		r := &transport.Request{Buf: make([]byte, 10)}
		a.Recv(r)
		watch, ok := a.Arm(nil)
		if !ok {
			t.Fatal("Arm gave no descriptors")
		}
		b.dropSession()
		mustSend(t, b, pattern(1, 10)) // on the next session, which a makes in the background
		for _, w := range watch {
			if !readable(w.FD) || !hungUp([]int{w.FD}) {
				t.Errorf("descriptor %d would not wake the driver", w.FD)
			}
		}
		if err := finish(a, r); err != nil {
			t.Error(err)
		}
	})
}

// The peer's goodbye is lost in a reset, and its process runs on.
func TestCloseEndsOnceThePeerHasForgottenTheConnection(t *testing.T) {
	eachWay(t, func(t *testing.T, a, b *conn) {
		b.resetStream(0)
		b.release()
		ctx, cancel := context.WithTimeout(t.Context(), hung)
		defer cancel()
		if err := a.Close(ctx); err != nil || ctx.Err() != nil {
			t.Errorf("Close gave %v, and its context %v", err, ctx.Err())
		}
	})
}

// The resend buffer alone would ask for an acknowledgement only after the log is full.
func TestAFullLogIsAcknowledged(t *testing.T) {
	a, b := pair(t, Options{})
	a.mu.Lock()
	for a.tx.resend.grow() {
	}
	a.mu.Unlock()
	for range maxLog + 1 {
		mustSend(t, a, []byte{1})
		mustRecv(t, b, []byte{1})
	}
}
