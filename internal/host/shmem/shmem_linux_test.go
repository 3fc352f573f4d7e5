package shmem

import (
	"errors"
	"net"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func offered(t *testing.T, size int) (*Segment, secure.Key) {
	t.Helper()
	s, err := Create(size)
	if err != nil {
		t.Fatal(err)
	}
	key := secure.NewKey()
	offer, err := Offer(key, s)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := errors.Join(offer.Close(), s.Close(), s.Close()); err != nil {
			t.Error(err)
		}
	})
	return s, key
}

func TestOfferServesManyAtOnce(t *testing.T) {
	s, key := offered(t, 8192)
	testrank.Each(255, func(i int) {
		view, err := Fetch(t.Context(), key, 4096)
		if err != nil {
			t.Error(err)
			return
		}
		view.Mem[i] = byte(i + 1)
		if len(view.Mem) != 4096 || view.Close() != nil {
			t.Errorf("fetcher %d: wrong length, or Close failed", i)
		}
	})
	for i, b := range s.Mem[:255] {
		if b != byte(i+1) {
			t.Fatalf("fetcher %d wrote to other memory", i)
		}
	}
}

func TestSegmentIsReservedAndOnlyGrows(t *testing.T) {
	const size = 5<<20 + 1
	s, _ := offered(t, size)
	var stat unix.Stat_t
	if err := unix.Fstat(s.FD(), &stat); err != nil || stat.Blocks*512 < size {
		t.Errorf("%d bytes reserved, error %v", stat.Blocks*512, err)
	}
	if unix.Ftruncate(s.FD(), 4096) == nil {
		t.Error("the file shrank")
	}
	if err := unix.Fallocate(s.FD(), 0, size, 4096); err != nil {
		t.Errorf("grow: %v", err)
	}
}

func TestRefusals(t *testing.T) {
	_, key := offered(t, 4096)
	unsealed, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	for want, try := range map[string]func() (*Segment, error){
		"must be positive":        func() (*Segment, error) { return Create(0) },
		"more than this host has": func() (*Segment, error) { return Create(1 << 60) },
		"holds only 4096":         func() (*Segment, error) { return Fetch(t.Context(), key, 8192) },
		"network namespace":       func() (*Segment, error) { return Fetch(t.Context(), secure.NewKey(), 4096) },
		"not sealed":              func() (*Segment, error) { return adopt(unsealed, 4096) },
	} {
		if _, err := try(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTheNameAloneGetsNothing(t *testing.T) {
	_, key := offered(t, 4096)
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socketName(key)})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	if _, err := receiveFile(t.Context(), conn, secure.NewKey()); !errors.Is(err, secure.ErrWrongKey) {
		t.Errorf("got %v", err)
	}
	if _, n, _, _, _ := conn.ReadMsgUnix(make([]byte, 64), make([]byte, 64)); n != 0 {
		t.Error("a descriptor was sent all the same")
	}
}

func readable(t *testing.T, fd int) bool {
	t.Helper()
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

func TestWakerReachesEveryRankThoughNoneDrains(t *testing.T) {
	key := secure.NewKey()
	wakers := make([]*Waker, 256)
	for id := range wakers {
		var err error
		if wakers[id], err = NewWaker(key, id); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = wakers[id].Close() })
	}
	for id, waker := range wakers {
		if readable(t, waker.FD()) {
			t.Fatalf("waker %d was woken early", id)
		}
		for range 20 {
			wakers[0].Wake(id)
		}
		if !readable(t, waker.FD()) {
			t.Fatalf("waker %d was not woken", id)
		}
	}
	allocs := testing.AllocsPerRun(10, func() {
		wakers[0].Wake(1)
		wakers[0].Wake(999)
		wakers[1].Drain()
	})
	if allocs > 0 || readable(t, wakers[1].FD()) {
		t.Errorf("%v allocations; still readable: %v", allocs, readable(t, wakers[1].FD()))
	}
}
