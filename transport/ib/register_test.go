//go:build linux && !nodlopen

package ib

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
)

// hiddenFromFork reports whether the page of b's first byte has MADV_DONTFORK.
func hiddenFromFork(t *testing.T, b []byte) bool {
	t.Helper()
	smaps, err := os.ReadFile("/proc/self/smaps")
	must(t, err)
	inside := false
	for line := range strings.Lines(string(smaps)) {
		var from, to uint64
		if _, err := fmt.Sscanf(line, "%x-%x", &from, &to); err == nil {
			inside = from <= flow.Address(b) && flow.Address(b) < to
		} else if inside && strings.HasPrefix(line, "VmFlags:") {
			return strings.Contains(line, " dc")
		}
	}
	t.Fatal("the address is not mapped")
	return false
}

func TestForkProtection(t *testing.T) {
	const size = 6 << 20
	for name, c := range map[string]struct {
		library string
		system
		hidden bool
	}{
		"a kernel that copies at a fork": {"NEW", system{}, false},
		"a kernel that does not":         {"NEW", system{needsForkInit: 1}, true},
		"a library that cannot tell":     {"OLD", system{}, true},
		"huge pages":                     {"NEW", system{needsForkInit: 1, hugePages: 2 << 20}, true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, c.library, 0)
			f.system(&system{needsForkInit: c.needsForkInit})
			a, b := f.rails(Options{}, 1).connect(t)
			f.system(&c.system)
			heap := make([]byte, size+200)
			src, dst := bytes.Clone(content(0, size+7))[7:], heap[100:][:size]
			a.register(t, src)
			release := b.register(t, dst)
			if hiddenFromFork(t, dst[size/2:]) != c.hidden || hiddenFromFork(t, heap) || hiddenFromFork(t, heap[size+100:]) {
				t.Errorf("want the buffer hidden: %v, and never its neighbours", c.hidden)
			}
			must(t, exec.Command("true").Run())
			must(t, oneWay(a, b, src, dst))
			if longest := f.counts().longest; longest <= flow.ChunkSize {
				t.Errorf("all was staged: the longest write had %d bytes", longest)
			}
			must(t, release())
			if hiddenFromFork(t, dst[size/2:]) {
				t.Error("the heap's pages stay hidden")
			}
		})
	}
}

func TestNoRDMAWithoutForkProtection(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	f.system(&system{needsForkInit: 1, tooLate: 1})
	_, err := f.host(Options{}, fakePort{name: "a0"}).Open(t.Context(), transport.Env{})
	mentions(t, err, "ibv_fork_init", "RDMAV_FORK_SAFE=1")
}

// The engine closes a registration to replace pages, whatever is open on it.
func TestRequestOutlivesItsRegistration(t *testing.T) {
	for _, closer := range []string{"receiver", "sender"} {
		t.Run(closer, func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			a, b := f.rails(Options{}, 1).connect(t)
			const size = 1 << 20
			send, recv := &transport.Request{Buf: content(0, size)}, &transport.Request{Buf: make([]byte, size)}
			release := map[string]func() error{"sender": a.register(t, send.Buf), "receiver": b.register(t, recv.Buf)}[closer]
			b.Recv(recv)
			func() {
				// The receiver grants, and only a sender that closes gets to write.
				sender := a.Conn.(*conn)
				a.Send(send)
				sender.mu.Lock()
				defer sender.mu.Unlock()
				_, err := b.Poll()
				must(t, err)
				if closer == "receiver" {
					must(t, release())
				} else {
					sender.advance(true) // the write's completion is left for the next poll
					sender.polled = true
				}
			}()
			must(t, release())
			must(t, together(func() error { return await(a, send) }, func() error { return await(b, recv) }))
			must(t, verify(recv, 0, size))
			log := map[string]*rank{"sender": a, "receiver": b}[closer].log
			exchangeUntil(t, a, b, "the warning", func() bool { return strings.Contains(log.String(), errDeregistered.Error()) })
		})
	}
}
