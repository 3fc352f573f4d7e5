//go:build linux

package ncclexport

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/socket"
)

// The C tests in cmd/libweft hold the plugin to NCCL's rules. These put the same
// paths under the race detector, and look at what C cannot see.

func start(t *testing.T, o Options) *Plugin {
	t.Helper()
	o.Log = cmp.Or(o.Log, slog.New(slog.NewTextHandler(t.Output(), nil)))
	o.Ifname = "lo"
	o.Timeout = 20 * time.Second
	o.TCP = socket.New(socket.Options{Workers: 3})
	o.Transports = append(o.Transports, o.TCP)
	p := &Plugin{Configure: func() (Options, error) { return o, nil }}
	id := must(p.Init())
	t.Cleanup(func() {
		if err := p.Finalize(id); err != nil || p.network != nil {
			t.Errorf("after the last finalize: %v, with the network %v", err, p.network)
		}
	})
	return p
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, from, to *Plugin) (out, in *Queue) {
	t.Helper()
	id, handle, err := to.Listen(0)
	for ; out == nil && err == nil; time.Sleep(wait.ShortestNap) {
		out, err = from.Connect(0, handle)
	}
	for ; in == nil && err == nil; time.Sleep(wait.ShortestNap) {
		in, err = to.Accept(id)
	}
	if err := errors.Join(err, to.CloseListen(id)); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = from.Close(out), to.Close(in) })
	return out, in
}

// post does what C does.
func post(q *Queue, buf []byte) *Request {
	index := q.Posted.Load() % MaxRequests
	r := &q.Requests[index]
	r.Data, r.Size = unsafe.Pointer(unsafe.SliceData(buf)), uint64(len(buf))
	q.Order[index] = uint8(index)
	r.Result.Store(int32(InProgress))
	q.Posted.Add(1)
	if q.Asleep.Swap(0) != 0 {
		wait.Event(q.Wakeup).Signal()
	}
	return r
}

func mapped(t *testing.T, size int) []byte {
	buf := must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	t.Cleanup(func() { _ = unix.Munmap(buf) })
	return buf
}

var random = rand.NewChaCha8([32]byte{})

// transfer sends a message of a random length, and checks it.
func transfer(t *testing.T, out, in *Queue, src, dst []byte) {
	t.Helper()
	src = src[:random.Uint64()%uint64(len(src))]
	must(random.Read(src))
	for _, r := range []*Request{post(out, src), post(in, dst)} {
		for Result(r.Result.Load()) == InProgress {
			time.Sleep(wait.ShortestNap)
		}
		if result := Result(r.Result.Load()); result != OK || int(r.Size) != len(src) {
			t.Fatalf("a message of %d bytes ended with the result %d and %d bytes", len(src), result, r.Size)
		}
	}
	if !bytes.Equal(src, dst[:len(src)]) {
		t.Fatalf("a message of %d bytes arrived changed", len(src))
	}
}

func TestLongMessagesAreSharedAmongWorkers(t *testing.T) {
	src, dst := mapped(t, 2<<20), mapped(t, 2<<20)
	var log testenv.Log
	p := start(t, Options{Log: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	out, in := connect(t, p, p)
	for deadline := time.Now().Add(time.Minute); strings.Count(log.String(), "workers=3") < 2; { // at both ends
		transfer(t, out, in, src, dst)
		if time.Now().After(deadline) {
			t.Fatalf("no workers took over:\n%s", &log)
		}
	}
	for range 20 {
		transfer(t, out, in, src, dst)
	}
}

// sideUser stands for verbs: a transport that goes on using its side stream.
type sideUser struct {
	transport.Transport
	transport.Endpoint
	sides chan io.ReadWriter
}

func (k sideUser) Open(ctx context.Context, env transport.Env) (_ transport.Endpoint, err error) {
	k.Endpoint, err = k.Transport.Open(ctx, env)
	return k, err
}

func (k sideUser) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	k.sides <- link.Side
	return k.Endpoint.Connect(ctx, link)
}

// resetAll resets the process's TCP connections, by connecting them to no address.
func resetAll() (resets int) {
	for _, entry := range must(os.ReadDir("/proc/self/fd")) {
		fd := must(strconv.Atoi(entry.Name()))
		if peer, _ := unix.Getpeername(fd); reflect.TypeOf(peer) == reflect.TypeFor[*unix.SockaddrInet4]() {
			var nowhere unix.RawSockaddr
			if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere)); errno == 0 {
				resets++
			}
		}
	}
	return resets
}

func TestSideStreamOfAnotherTransportOutlivesResets(t *testing.T) {
	k := sideUser{Transport: faultconn.New(faultconn.Options{}), sides: make(chan io.ReadWriter, 2)}
	p := start(t, Options{Transports: []transport.Transport{k}})
	connect(t, p, p)
	a, b := <-k.sides, <-k.sides
	for _, ends := range [][2]io.ReadWriter{{a, b}, {b, a}} {
		if resetAll() == 0 {
			t.Fatal("there was no connection to reset")
		}
		want, got := bytes.Repeat([]byte("repair"), 2000), make([]byte, 12000)
		must(ends[0].Write(want))
		if _, err := io.ReadFull(ends[1], got); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("the side stream gave %v, and %.20q", err, got)
		}
	}
}

// uncabled stands for verbs on a host whose ports are all down.
type uncabled struct{ sideUser }

func (k uncabled) Open(ctx context.Context, env transport.Env) (_ transport.Endpoint, err error) {
	k.Endpoint, err = k.Transport.Open(ctx, env)
	return k, err
}

func (uncabled) Devices() []transport.Device { return []transport.Device{{Name: "mlx5_0", Port: 1}} }

func (uncabled) Connect(context.Context, transport.Link) (transport.Conn, error) {
	return nil, transport.ErrNotApplicable
}

func TestPortsThatAreDownLeaveNCCLTheInterfaces(t *testing.T) {
	p := start(t, Options{Transports: []transport.Transport{uncabled{sideUser{Transport: faultconn.New(faultconn.Options{})}}}})
	if d, count, err := p.Device(0); err != nil || count != 1 || d.Name != "lo" {
		t.Fatalf("got %d devices, the first %+v: %v", count, d, err)
	}
	out, in := connect(t, p, p)
	transfer(t, out, in, mapped(t, 1<<20), mapped(t, 1<<20))
}

func TestEndsWithDifferentTransportsMeetOnTCP(t *testing.T) {
	src, dst := mapped(t, 1<<20), mapped(t, 1<<20)
	rich, plain := start(t, Options{Transports: []transport.Transport{faultconn.New(faultconn.Options{})}}), start(t, Options{})
	for _, ends := range [][2]*Plugin{{rich, plain}, {plain, rich}} {
		out, in := connect(t, ends[0], ends[1])
		transfer(t, out, in, src, dst)
	}
}
