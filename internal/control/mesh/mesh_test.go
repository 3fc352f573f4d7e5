package mesh

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os/exec"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
)

func peerOf(t *Table, rank int) Peer {
	return Peer{t.Host(rank), t.Addrs(rank), t.Info(rank), t.entry(rank).process}
}

func FuzzTable(f *testing.F) {
	addrs := []netip.AddrPort{netip.MustParseAddrPort("10.0.0.1:1"), netip.MustParseAddrPort("[fd00::1]:65535")}
	f.Add(EncodeTable([]Peer{{"a", addrs, []byte{1}, ThisProcess()}, {Host: "b"}, {Host: "a", Addrs: addrs[1:]}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		table, err := ParseTable(b)
		if err != nil {
			return
		}
		peers := make([]Peer, table.Len())
		for rank := range peers {
			peers[rank] = peerOf(table, rank)
		}
		again, err := ParseTable(EncodeTable(peers))
		if err != nil {
			t.Fatal(err)
		}
		for rank, want := range peers {
			if got := peerOf(again, rank); !reflect.DeepEqual(got, want) {
				t.Errorf("rank %d: %v became %v", rank, want, got)
			}
		}
	})
}

type recorder struct{ messages []string }

func (r *recorder) Receive(_ int, msg []byte) { r.messages = append(r.messages, string(msg)) }
func (r *recorder) Changed(int, State, error) {}
func (r *recorder) OutOfDescriptors(error)    {}

// stoppedLink is a link that can take frames, and starts no goroutine.
func stoppedLink() (*link, *recorder) {
	n := Serve(Config{Network: TCP{}, PeerTimeout: time.Second, Log: slog.Default()})
	r := new(recorder)
	n.stop()
	n.handler = r
	return n.link(1), r
}

func frame(acked, number uint64, body string) []byte {
	return append(wire.Message{}.Uint(acked).Bool(false).Uint(number).Int(kindData), body...)
}

func TestEachMessageIsDeliveredOnceAndInOrder(t *testing.T) {
	l, r := stoppedLink()
	for _, number := range []uint64{1, 2, 1, 2, 0, 3} {
		if err := l.take(frame(0, number, fmt.Sprint(number))); err != nil {
			t.Fatal(err)
		}
	}
	if l.take(frame(0, 5, "a gap")) == nil || l.take(frame(2, 4, "more than was sent")) == nil {
		t.Error("a frame that cannot be true was taken")
	}
	if !slices.Equal(r.messages, []string{"1", "2", "3"}) {
		t.Errorf("delivered %q", r.messages)
	}
}

func FuzzFrames(f *testing.F) {
	f.Add(frame(1, 1, "a"), frame(2, 2, "b"))
	f.Add(frame(0, 1, "a"), []byte{0, 1, 2, kindGoodbye})
	f.Fuzz(func(t *testing.T, a, b []byte) {
		l, r := stoppedLink()
		_ = l.send([]byte("out"))
		l.takeFrames()
		_, _ = l.take(a), l.take(b)
		l.takeFrames()
		if l.acked > 1 || uint64(len(r.messages)) > l.received {
			t.Errorf("%d acknowledged, %d delivered, %d received", l.acked, len(r.messages), l.received)
		}
	})
}

func TestProcessExitIsSeenBeforeItIsReaped(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs /proc")
	}
	cmd := exec.Command("sleep", "600")
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = cmd.Wait() }()
	child := process{namespace: thisProcess().namespace, pid: cmd.Process.Pid}
	child.startTime, _ = startTimeOf(child.pid)
	p := decodeProcess(child.encode())
	if !p.running() || p.ended() {
		t.Error("the child is not seen running")
	}
	child.namespace = "another machine"
	if decodeProcess(child.encode()) != (process{}) {
		t.Error("a process id from another machine was believed")
	}
	_ = cmd.Process.Kill()
	for began := time.Now(); !p.ended(); time.Sleep(time.Millisecond) {
		if time.Since(began) > 10*time.Second {
			t.Fatal("the child is not seen to have ended")
		}
	}
}

func TestLinkLocalAddressesTakeThisHostsZones(t *testing.T) {
	parse := func(list string) (addrs []netip.AddrPort) {
		for text := range strings.FieldsSeq(list) {
			addrs = append(addrs, netip.MustParseAddrPort(text))
		}
		return addrs
	}
	got := Dialable(parse("[fe80::1]:1 10.0.0.1:2"), parse("[fe80::2%a]:3 [fe80::3%b]:4"))
	if want := parse("[fe80::1%a]:1 [fe80::1%b]:1 10.0.0.1:2"); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestRunningOutOfDescriptorsGetsOneRemedy(t *testing.T) {
	err := ExplainLimit(ExplainLimit(fmt.Errorf("socket: %w", syscall.EMFILE)))
	if strings.Count(err.Error(), "ulimit -n") != 1 {
		t.Errorf("got %v", err)
	}
}
