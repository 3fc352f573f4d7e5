package socket

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

// swap sends out and receives in, spinning as the engine does.
func swap(c transport.Conn, send, recv *transport.Request) error {
	send.Done, recv.Done = false, false
	c.Recv(recv)
	c.Send(send)
	for !send.Done || !recv.Done {
		if _, err := c.Poll(); err != nil {
			return err
		}
	}
	return nil
}

// BenchmarkExchange times two ends that send to each other at once, over loopback.
func BenchmarkExchange(b *testing.B) {
	for _, size := range []int{8, 1 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 16 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			near, far := transporttest.Pair(b, New(Options{}), transporttest.Options{})
			run := func(c transport.Conn, mine, theirs []byte) error {
				send, recv := &transport.Request{Buf: mine}, &transport.Request{Buf: make([]byte, size)}
				for range b.N {
					if err := swap(c, send, recv); err != nil {
						return err
					}
				}
				if !bytes.Equal(recv.Buf, theirs) {
					return fmt.Errorf("wrong bytes in a message of %d", size)
				}
				return nil
			}
			first, second := pattern(1, size), pattern(2, size)
			b.SetBytes(int64(size))
			b.ReportAllocs()
			b.ResetTimer()
			result := make(chan error, 1)
			go func() { result <- run(far, second, first) }()
			for _, err := range []error{run(near, first, second), <-result} {
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
