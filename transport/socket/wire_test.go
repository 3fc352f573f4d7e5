package socket

import (
	"bytes"
	"errors"
	"log/slog"
	"net"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/transport"
)

// socketWith returns a descriptor from which data can be read.
func socketWith(t *testing.T, data []byte) int {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err == nil {
		err = errors.Join(unix.SetNonblock(fds[0], true), unix.SetNonblock(fds[1], true))
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { closeFD(fds[1]) })
	_, _ = unix.Write(fds[1], data) // as much as fits
	return fds[0]
}

func frame(h header, body string) []byte {
	var b [headerSize]byte
	h.put(b[:])
	return append(b[:], body...)
}

// FuzzSession plays a peer that holds the key and says anything at all.
func FuzzSession(f *testing.F) {
	f.Add(frame(header{size: 2, span: 2, length: 2, flags: flagAck}, "hi"), []byte{}, appendControl(nil, controlAck, 0, 1))
	f.Add(frame(header{size: 4, span: 4, length: 2}, "ab"), frame(header{size: 4, span: 4, offset: 2, length: 2}, "cd"),
		appendControl(nil, controlShare, 1, 5))
	f.Add(frame(header{size: 1 << 40, span: 1, length: 1, flags: flagSpliced}, "x"), frame(header{seq: 1, ack: 9}, ""),
		appendControl(appendControl(nil, controlClosing, 0, 1), controlBye, 0, 0))
	f.Add(frame(header{size: 1, span: 1, length: 1, flags: flagCoalesced}, "x"), []byte{}, []byte{})
	f.Add(frame(header{size: 1 << 20, flags: flagShared}, ""), []byte{}, appendControl(nil, controlLanes, 0, 0))
	f.Fuzz(func(t *testing.T, first, second, control []byte) {
		e := &endpoint{log: slog.New(slog.DiscardHandler), life: t.Context(), conns: map[linkID]*conn{}}
		e.memory.add(memoryLimit)
		c := e.newConn(transport.Link{}, offer{Workers: 2}, offer{Workers: 2})
		defer c.release()
		c.meters = make([]meter, 2)
		s := &session{control: controlStream{fd: socketWith(t, control)}}
		for i, data := range [][]byte{first, second} {
			s.addStream(socketWith(t, data), route{i, i}, c)
			s.rails[i].share = 0.5
		}
		s.fds = []int{s.control.fd, s.streams[0].fd, s.streams[1].fd}
		s.balance = newBalancer(s.rails)
		c.session = s

		const room = 64
		memory := make([]byte, 3*room)
		c.Send(&transport.Request{Buf: bigBuffer[:100]})
		c.Send(&transport.Request{Buf: bigBuffer[:stripeMin]})
		r := &transport.Request{Done: true}
		for range 2 * sweepEvery {
			if r.Done {
				if r.N < 0 {
					t.Fatalf("a message of %d bytes", r.N)
				}
				*r = transport.Request{Buf: memory[room : 2*room]}
				c.Recv(r)
			}
			if _, err := c.Poll(); err != nil {
				break
			}
		}
		clear(memory[room : 2*room])
		if slices.Max(memory) != 0 {
			t.Error("it wrote outside the buffer")
		}
	})
}

func FuzzOffer(f *testing.F) {
	local := nics("a 10.0.0.1/24 fd00::1/64", "b? fe80::1/64")
	var seed bytes.Buffer
	if err := wire.WriteJSON(&seed, offer{NICs: nics("x 10.0.0.2/24", "y? fe80::2/64"), Streams: 2}); err != nil {
		f.Fatal(err)
	}
	f.Add(seed.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		var o offer
		if wire.ReadJSON(bytes.NewReader(data), maxSideMessage, &o) != nil || o.check() != nil {
			return
		}
		for _, p := range findPaths(offer{NICs: local}, o, defaultRoute(local)) {
			if p.remote >= len(o.NICs) || len(p.addrs) == 0 || !p.addrs[0].to.IsValid() {
				t.Errorf("%+v gave the path %+v", o, p)
			}
		}
	})
}

func TestImpossibleHellosAreRefused(t *testing.T) {
	a, b := pair(t, Options{})
	for _, h := range []hello{
		{Generation: 0, Count: 2}, {Generation: 1, Count: 2}, {Generation: 2, Count: 1}, {Generation: 2, Count: maxStreams + 2},
		{Generation: 2, Count: 2, Dialler: 1}, {Generation: 2, Count: 2, Listener: 1}, {Generation: 2, Count: 2, Index: 2},
	} {
		if b.gather(&net.TCPConn{}, h) {
			t.Errorf("%+v was taken", h)
		}
	}
	mustSend(t, a, pattern(1, 10))
	mustRecv(t, b, pattern(1, 10))
}

func TestStrangersDelayNobody(t *testing.T) {
	a, b := pair(t, Options{})
	for _, greeting := range []string{"", "weft", "GET / HTTP/1.1\r\n\r\n", string(pattern(1, 5000))} {
		stranger, err := net.Dial("tcp", b.e.nics[0].Addrs[0].At.String())
		if err != nil {
			t.Fatal(err)
		}
		defer stranger.Close()
		_, _ = stranger.Write([]byte(greeting))
	}
	b.dropSession()
	mustSend(t, a, pattern(1, 10))
	mustRecv(t, b, pattern(1, 10))
}
