package shm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
)

const echoLength = 3 << 20

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"echo": echo, "echo with /dev/shm full": func() error {
		if err := unix.Mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=4k"); err != nil {
			return err
		}
		if os.WriteFile("/dev/shm/filler", make([]byte, 8192), 0o600) == nil {
			return errors.New("/dev/shm is not full")
		}
		return echo()
	}})
}

// echo is the other process. It returns each message until it is killed.
func echo() error {
	key := secure.FromToken(fmt.Sprint("test ", os.Getpid()))
	c, err := new(endpoint).Connect(context.Background(), transport.Link{Side: os.NewFile(3, "side"), Key: key, First: true, SameHost: true})
	for buf := make([]byte, echoLength); err == nil; {
		if err = complete(c, c.Recv, buf, true); err == nil {
			err = complete(c, c.Send, buf, true)
		}
	}
	return err
}

func complete(c transport.Conn, post func(*transport.Request), buf []byte, sleep bool) error {
	r := transport.Request{Buf: buf}
	post(&r)
	for deadline := time.Now().Add(30 * time.Second); !r.Done; {
		var watch []transport.Watch
		if sleep {
			watch, _ = c.Arm(nil)
		}
		moved, err := c.Poll()
		if err != nil {
			return err
		}
		if !moved && len(watch) > 0 {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(watch[0].FD), Events: unix.POLLIN}}, 31_000)
		}
		if time.Now().After(deadline) {
			return os.ErrDeadlineExceeded
		}
	}
	return nil
}

// startEcho connects to a new process and checks that a message comes back.
func startEcho(t *testing.T, role string, unshare uintptr) (c transport.Conn, kill func()) {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	mine, theirs := os.NewFile(uintptr(fds[0]), "side"), os.NewFile(uintptr(fds[1]), "side")
	defer mine.Close()
	argv := testrank.Argv(t, role)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.ExtraFiles = []*os.File{theirs}
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unshare}
	if err := errors.Join(cmd.Start(), theirs.Close()); err != nil {
		t.Fatal(err)
	}
	kill = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	t.Cleanup(kill)
	key := secure.FromToken(fmt.Sprint("test ", cmd.Process.Pid))
	c, err = new(endpoint).Connect(t.Context(), transport.Link{Side: mine, Key: key, SameHost: true, Peer: "rank 1"})
	if err != nil {
		t.Fatal(err)
	}
	sent, got := bytes.Repeat([]byte("abc"), echoLength/3), make([]byte, echoLength)
	if err := errors.Join(complete(c, c.Send, sent, true), complete(c, c.Recv, got, true)); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("the echo is wrong; error: %v", err)
	}
	return c, kill
}

func TestWorksWhenDevShmIsFull(t *testing.T) {
	testenv.Root(t)
	c, kill := startEcho(t, "echo with /dev/shm full", unix.CLONE_NEWNS)
	kill()
	if err := c.Close(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestCrashesAreNoticedAndLeaveNothing(t *testing.T) {
	mappings := func() string {
		maps, err := os.ReadFile("/proc/self/maps")
		if err != nil {
			t.Fatal(err)
		}
		return string(maps)
	}
	for round := range 4 {
		c, kill := startEcho(t, "echo", 0)
		// A file with no name goes when the last process lets go of it.
		if !strings.Contains(mappings(), "/memfd:weft (deleted)") {
			t.Error("the segment is not an anonymous file")
		}
		kill()
		post := []func(*transport.Request){c.Recv, c.Send}[round%2]
		if err := complete(c, post, make([]byte, echoLength), round < 2); err == nil || !strings.Contains(err.Error(), "rank 1") {
			t.Errorf("round %d: got %v, want the peer's death", round, err)
		}
		if err := c.Close(t.Context()); err != nil || strings.Contains(mappings(), "memfd:weft") {
			t.Errorf("a segment is still mapped; error: %v", err)
		}
	}
}

// manyConns is a rank that has many connections already.
type manyConns struct{ shmTransport }

func (manyConns) Open(context.Context, transport.Env) (transport.Endpoint, error) {
	e := new(endpoint)
	e.conns.Store(1000)
	return e, nil
}

// confined is a rank that connects from a thread that setUp has changed.
type confined struct {
	shmTransport
	*endpoint
	setUp func() error
}

func (c confined) Open(context.Context, transport.Env) (transport.Endpoint, error) { return c, nil }

func (c confined) Connect(ctx context.Context, link transport.Link) (conn transport.Conn, err error) {
	var wg sync.WaitGroup
	wg.Go(func() {
		runtime.LockOSThread() // The thread ends with the goroutine.
		if err = c.setUp(); err == nil {
			conn, err = c.endpoint.Connect(ctx, link)
		}
	})
	wg.Wait()
	return conn, err
}

// wantFallBack checks that both ends use the network, and warn of the reason.
func wantFallBack(t *testing.T, setUp func() error, reason string) {
	t.Helper()
	x, y := net.Pipe()
	defer x.Close()
	key := secure.NewKey()
	var wg sync.WaitGroup
	for side, shm := range map[net.Conn]transport.Transport{x: confined{endpoint: new(endpoint), setUp: setUp}, y: New()} {
		var log testenv.Log
		env := transport.Env{Log: log.Logger()}
		r, err := transport.Open(t.Context(), env, []transport.Transport{shm, faultconn.New(faultconn.Options{Name: "network"})}, nil)
		if err != nil {
			t.Fatal(err)
		}
		wg.Go(func() {
			_, choice, err := r.Connect(t.Context(), transport.Link{Side: side, First: side == x, Key: key, SameHost: true})
			if err != nil || choice.Transport != "network" || !strings.Contains(log.String(), reason) {
				t.Errorf("chose %q, error %v, log %q", choice.Transport, err, &log)
			}
		})
	}
	wg.Wait()
}

func TestContainersWithOneHostNameUseTheNetwork(t *testing.T) {
	testenv.Root(t)
	wantFallBack(t, func() error { return unix.Unshare(unix.CLONE_NEWNET) }, "another network namespace")
}

func TestNoRoomForASegmentUsesTheNetwork(t *testing.T) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_FSIZE, &limit); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Setrlimit(unix.RLIMIT_FSIZE, &limit) }()
	wantFallBack(t, func() error {
		return unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: uint64(segmentSize(minBufferShift)), Max: limit.Max})
	}, "ulimit -f")
}
