package shm

import (
	"bytes"
	"errors"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

func TestConformance(t *testing.T) {
	opts := transporttest.Options{}
	if testing.Short() {
		opts = transporttest.Options{Large: 1 << 20, Messages: 200}
	}
	t.Run("first connections", func(t *testing.T) { transporttest.Run(t, New(), opts) })
	t.Run("smallest buffers", func(t *testing.T) {
		transporttest.Run(t, New(), transporttest.Options{Peer: manyConns{}, Large: 1 << 20, Messages: 200})
	})
}

func TestRefusesAnotherHost(t *testing.T) {
	_, err := new(endpoint).Connect(t.Context(), transport.Link{})
	if !errors.Is(err, transport.ErrNotApplicable) {
		t.Errorf("got %v", err)
	}
}

func TestMemoryOfManyConnectionsIsBounded(t *testing.T) {
	total := 0
	for n := range int64(256) {
		total += segmentSize(bufferShiftFor(n + 1))
	}
	if total > 32<<20 {
		t.Errorf("256 connections map %d bytes", total)
	}
}

func TestCopyModeFollowsTheFasterAndIgnoresOneStall(t *testing.T) {
	var costs copyCosts
	feed := func(cache, memory time.Duration, times int) copyMode {
		for range times {
			costs.observe(throughCache, 32<<10, cache)
			costs.observe(throughMemory, 32<<10, memory)
		}
		return costs.preferred()
	}
	near, far := 2*time.Microsecond, 8*time.Microsecond
	if feed(near, 3*time.Microsecond, 10) != throughCache || feed(time.Second, 3*time.Microsecond, 1) != throughCache {
		t.Error("left the cache while it was faster")
	}
	if feed(far, 3*time.Microsecond, 10) != throughMemory {
		t.Error("kept to the cache while it was slower")
	}
	if feed(near, 3*time.Microsecond, 10) != throughCache {
		t.Error("did not return to the cache")
	}
}

func TestCellNumbersWrap(t *testing.T) {
	x, y := transporttest.Pair(t, New(), transporttest.Options{})
	a, b := x.(*conn), y.(*conn)
	const start = 1<<32 - cellCount
	a.written, a.peerRead = start, start
	b.read = start
	b.mine.ack.Store(start)
	for i := range a.mine.cells {
		a.mine.cells[i].head.Store(start - cellCount + 1 + uint64(i))
	}
	for i := range 4 * cellCount {
		want := bytes.Repeat([]byte{byte(i)}, i)
		r := transport.Request{Buf: make([]byte, i)}
		b.Recv(&r)
		if r.Done {
			t.Fatalf("message %d arrived before it was sent", i)
		}
		a.Send(&transport.Request{Buf: want})
		if _, err := b.Poll(); err != nil || !r.Done || !bytes.Equal(r.Buf, want) {
			t.Fatalf("message %d: %+v, error %v", i, r, err)
		}
	}
}

func TestGarbageIsAnError(t *testing.T) {
	for name, piece := range map[string]chunk{
		"inline but long":           {},
		"no such buffer":            {buffer: bufferCount, length: 100},
		"the receiver's own buffer": {buffer: bufferCount - 1, length: 100},
		"past the message":          {length: 101},
	} {
		a, b := transporttest.Pair(t, New(), transporttest.Options{})
		cell := &a.(*conn).mine.cells[0]
		cell.length = 100
		cell.head.Store(packHead(1, piece))
		r := transport.Request{Buf: make([]byte, 1000)}
		b.Recv(&r)
		if _, err := b.Poll(); r.Done || err == nil || !strings.Contains(err.Error(), "garbage") {
			t.Errorf("%s: done %v, error %v", name, r.Done, err)
		}
	}
}

// FuzzDirection overwrites what the peer controls. Nothing may panic, or write
// outside a posted buffer.
func FuzzDirection(f *testing.F) {
	x, y := transporttest.Pair(f, New(), transporttest.Options{})
	theirs := unsafe.Slice((*byte)(unsafe.Pointer(x.(*conn).mine)), unsafe.Sizeof(direction{}))
	for _, length := range []int{8, 100, 20_000} {
		x.Send(&transport.Request{Buf: make([]byte, length)})
	}
	f.Add(bytes.Clone(theirs[:6*64]), uint64(0))
	f.Add([]byte{}, ^uint64(0))
	b := y.(*conn)
	f.Fuzz(func(t *testing.T, cells []byte, ack uint64) {
		c := newConn(b.segment, b.socket, b.bufferShift, transport.Link{})
		clear(theirs)
		copy(theirs, cells)
		c.theirs.ack.Store(ack)
		memory := bytes.Repeat([]byte{0xEE}, 30_000)
		for range 4 {
			c.Recv(&transport.Request{Buf: memory[:25_000]})
		}
		c.Send(&transport.Request{Buf: bytes.Repeat([]byte{1}, 300_000)})
		for range 10 {
			_, _ = c.Poll()
		}
		if bytes.Count(memory[25_000:], []byte{0xEE}) != 5000 {
			t.Error("wrote past the buffer")
		}
	})
}
