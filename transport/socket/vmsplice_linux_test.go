package socket

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

func TestReusedPagesAreNeverDelivered(t *testing.T) {
	t.Run("closed", func(t *testing.T) { testReusedPages(t, func(c *conn) { _ = c.Close(t.Context()) }) })
	// No packet tells the receiver, as if the network had dropped them all.
	t.Run("closed unheard", func(t *testing.T) { testReusedPages(t, (*conn).release) })
}

func testReusedPages(t *testing.T, giveUp func(*conn)) {
	eachWay(t, func(t *testing.T, a, b *conn) {
		mustSend(t, a, pattern(2, 10))
		buf := pattern(1, copyLimit+1)
		a.Send(&transport.Request{Buf: buf})
		if a.e.pipes.made == 0 {
			t.Fatal("the message was copied, not spliced")
		}
		for _, fd := range a.session.fds {
			keepsOpen, err := unix.Dup(fd)
			if err != nil {
				t.Fatal(err)
			}
			defer closeFD(keepsOpen)
		}
		err := wait.Until(t.Context(), func() (inKernel bool, _ error) {
			_, err := a.Poll()
			return a.session.queued == 0, err
		})
		if err != nil {
			t.Fatal(err)
		}
		mustRecv(t, b, pattern(2, 10))
		giveUp(a)
		clear(buf)
		r := &transport.Request{Buf: make([]byte, len(buf))}
		b.Recv(r)
		if err := finish(b, r); !errors.Is(err, errPeerClosed) {
			t.Errorf("got %v, want %v", err, errPeerClosed)
		}
	})
}

func TestNothingIsSplicedToAPeerWithoutCloseFlags(t *testing.T) {
	a, b := pair(t, Options{})
	b.flags.mine.Store(endUnmapped)
	a.Send(&transport.Request{Buf: pattern(1, copyLimit+1)})
	if a.e.pipes.made != 0 {
		t.Error("the message was spliced")
	}
}
