package bench_test

import (
	"bytes"
	"context"
	"runtime"
	"testing"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/shm"
	"github.com/weftccl/weft/transport/socket"
	"github.com/weftccl/weft/transport/transporttest"
)

// rawEnd drives one end of a connection by spinning, with no engine above it.
type rawEnd struct {
	conn       transport.Conn
	_          [128]byte // keeps the two ends' requests off each other's cache lines
	send, recv transport.Request
	_          [128]byte
}

func (e *rawEnd) move(send, recv bool) error {
	e.send.Done, e.recv.Done = !send, !recv
	if recv {
		e.conn.Recv(&e.recv)
	}
	if send {
		e.conn.Send(&e.send)
	}
	for !e.send.Done || !e.recv.Done {
		if _, err := e.conn.Poll(); err != nil {
			return err
		}
	}
	return nil
}

// rawPatterns each move one message in each direction.
var rawPatterns = []struct {
	name  string
	round func(e *rawEnd, first bool) error
}{
	{"pingpong", func(e *rawEnd, first bool) error {
		if err := e.move(first, !first); err != nil {
			return err
		}
		return e.move(!first, first)
	}},
	{"exchange", func(e *rawEnd, _ bool) error { return e.move(true, true) }},
}

// BenchmarkTransport times a round on a bare connection between two threads.
// Half a pingpong round is the time of one message.
func BenchmarkTransport(b *testing.B) {
	if runtime.GOMAXPROCS(0) < 2 {
		b.Skip("needs a core for each end")
	}
	for _, tr := range []transport.Transport{shm.New(), socket.New(socket.Options{})} {
		for _, pattern := range rawPatterns {
			for _, size := range []human.Size{8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20} {
				b.Run(tr.Name()+"/"+pattern.name+"/"+sizeName(size), func(b *testing.B) {
					timeRounds(b, tr, int(size), pattern.round)
				})
			}
		}
	}
}

func timeRounds(b *testing.B, tr transport.Transport, size int, round func(*rawEnd, bool) error) {
	if tr.Name() == "shm" && runtime.GOOS != "linux" {
		b.Skip("needs Linux")
	}
	near, far := &rawEnd{}, &rawEnd{}
	near.conn, far.conn = transporttest.Pair(b, tr, transporttest.Options{})
	for i, e := range []*rawEnd{near, far} {
		e.send.Buf = bytes.Repeat([]byte{byte(i), 2, 3, 4, 5, 6, 7}, size/7+1)[:size]
		e.recv.Buf = bytes.Repeat([]byte{0xFF}, size)
	}
	b.SetBytes(2 * int64(size))
	ends := []*rawEnd{near, far}
	timeBoth(b, func(_ context.Context, rank int) error { return round(ends[rank], rank == 0) })
	b.StopTimer()
	if !bytes.Equal(near.recv.Buf, far.send.Buf) || !bytes.Equal(far.recv.Buf, near.send.Buf) {
		b.Fatal("the messages differ")
	}
}
