package socket

import (
	"bytes"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

// coalesces asks the kernel whether it may keep c's short messages back.
func coalesces(t *testing.T, c *conn) bool {
	t.Helper()
	noDelay, err := unix.GetsockoptInt(c.session.streams[0].fd, unix.IPPROTO_TCP, unix.TCP_NODELAY)
	if err != nil {
		t.Fatal(err)
	}
	return noDelay == 0
}

func sendBurst(t *testing.T, c *conn, messages, size int) {
	t.Helper()
	for i := range messages {
		mustSend(t, c, pattern(uint64(i), size))
	}
}

func TestABurstEnds(t *testing.T) {
	for name, end := range map[string]func(t *testing.T, a *conn){
		"at a receive":      func(_ *testing.T, a *conn) { a.Recv(&transport.Request{}) },
		"at a long message": func(t *testing.T, a *conn) { mustSend(t, a, pattern(1, coalesceLimit+1)) },
		"when the rank waits between sends": func(t *testing.T, a *conn) {
			for range burstEnd {
				a.e.waits.Add(1)
				mustSend(t, a, nil)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, _ := pair(t, Options{})
			sendBurst(t, a, burstStart-1, 10)
			if coalesces(t, a) {
				t.Fatal("a few messages were taken for a burst")
			}
			sendBurst(t, a, 1, 10)
			if !coalesces(t, a) {
				t.Fatal("a burst does not share packets")
			}
			end(t, a)
			if coalesces(t, a) {
				t.Error("messages may still be kept back")
			}
		})
	}
}

// Point-to-point calls have a connection for each direction.
func TestADialogueOnTwoConnectionsIsNoBurst(t *testing.T) {
	a, b := pair(t, Options{})
	for i := range uint64(4 * burstStart) {
		r := &transport.Request{Buf: make([]byte, 10)}
		b.Recv(r)
		if _, err := b.Poll(); err != nil {
			t.Fatal(err)
		}
		a.e.waits.Store(b.e.waits.Load()) // as if a's rank had been the one to wait
		mustSend(t, a, pattern(i, 10))
		if err := finish(b, r); err != nil || coalesces(t, a) {
			t.Fatalf("message %d: coalescing is %v, error %v", i, coalesces(t, a), err)
		}
	}
}

// Loopback delivers within the call that sends, so a message that takes many polls
// is waiting for the kernel's timer.
func TestTheEndOfABurstWaitsForNoTimer(t *testing.T) {
	for _, size := range []int{0, 10, 1000, 5000, coalesceLimit} {
		for messages := burstStart; messages < burstStart+12; messages++ {
			a, b := pair(t, Options{})
			for range 20 { // use up a new stream's prompt acknowledgements
				sendBurst(t, b, 1, 10)
				mustRecv(t, a, pattern(0, 10))
				sendBurst(t, a, 1, 10)
				mustRecv(t, b, pattern(0, 10))
			}
			setOption(b.session.streams[0].fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0)
			sendBurst(t, a, messages, size)
			for i := range messages {
				r := &transport.Request{Buf: make([]byte, size)}
				b.Recv(r)
				for polls := 0; !r.Done; polls++ {
					b.Arm(nil) // which ends a pause
					if _, err := b.Poll(); err != nil || polls == 1000 {
						t.Fatalf("message %d of %d, of %d bytes, is held up: error %v", i, messages, size, err)
					}
				}
				if !bytes.Equal(r.Buf, pattern(uint64(i), size)) {
					t.Fatalf("message %d of %d, of %d bytes, arrived wrong", i, messages, size)
				}
			}
		}
	}
}

// Such a peer, as on macOS, would leave the end of each burst to its kernel's timer.
func TestNoCoalescingForAPeerWithoutQuickAck(t *testing.T) {
	a, b := pair(t, Options{})
	a.mu.Lock()
	a.remote.Coalesces = false
	a.mu.Unlock()
	a.dropSession() // the next session goes by that
	mustSend(t, a, nil)
	mustRecv(t, b, nil)
	sendBurst(t, a, 2*burstStart, 10)
	if coalesces(t, a) {
		t.Error("messages may be kept back")
	}
}

func TestABurstOutlastsAResetAndClose(t *testing.T) {
	eachWay(t, func(t *testing.T, a, b *conn) {
		const messages = 4 * burstStart
		sendBurst(t, a, messages, 100)
		mustRecv(t, b, pattern(0, 100)) // which reads ahead
		b.dropSession()
		if err := a.Close(t.Context()); err != nil {
			t.Fatal(err)
		}
		for i := uint64(1); i < messages; i++ {
			mustRecv(t, b, pattern(i, 100))
		}
	})
}

func TestBurstsGiveTheirMemoryBack(t *testing.T) {
	a, b := pair(t, Options{})
	sendBurst(t, a, 50, 100)
	for i := range uint64(50) {
		mustRecv(t, b, pattern(i, 100))
	}
	for _, c := range []*conn{a, b} {
		held := memoryLimit - c.e.memory.left.Load()
		c.release()
		if left := c.e.memory.left.Load(); held == 0 || left != memoryLimit {
			t.Errorf("it held %d bytes, and left %d of %d", held, left, memoryLimit)
		}
	}
}
