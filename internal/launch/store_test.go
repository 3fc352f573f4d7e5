package launch

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func brief(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 150*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// server answers every connection with the reply, and then stays silent.
func server(t *testing.T, reply string) tcpStore {
	return serve(t, func(conn net.Conn) {
		_, _ = io.WriteString(conn, reply)
		_, _ = io.Copy(io.Discard, conn)
	})
}

func serve(t *testing.T, answer func(net.Conn)) tcpStore {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			answer(conn)
			conn.Close()
		}
	}()
	return tcpStore{l.Addr().String()}
}

func TestTCPStoreFaults(t *testing.T) {
	pong := strings.Repeat("\x00", 4*8)
	if _, err := server(t, "HTTP/1.1 400").Get(t.Context(), "k"); !errors.Is(err, errNotTCPStore) {
		t.Errorf("a web server gave %v", err)
	}
	if _, err := server(t, pong+"\x00\xff\xff\xff\xff\xff\xff\xff\xff").Get(t.Context(), "k"); err == nil || !strings.Contains(err.Error(), "over the limit") {
		t.Errorf("a huge length gave %v", err)
	}
	for _, reply := range []string{"", pong} {
		if _, err := server(t, reply).Get(brief(t), "k"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("silence after %q gave %v", reply, err)
		}
	}
}

func TestOnceStore(t *testing.T) {
	path := filepath.Join(t.TempDir(), "greeting")
	var stores [2]*onceStore
	for rank := range stores {
		share := func(value []byte) ([]byte, error) { return fileBroadcast(path, rank, value) }
		stores[rank] = &onceStore{new(onceState), rank, share, Network{Ifname: "nosuch"}}
		stores[rank] = Network{Ifname: "lo"}.Confine(stores[rank]).(*onceStore)
	}
	for _, want := range []string{"first", "second", strings.Repeat("third", 10_000)} {
		if got, err := stores[1].Get(brief(t), "k"); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("Get before Set gave %.10q, %v", got, err)
		}
		if err := stores[0].Set(t.Context(), "k", []byte(want)); err != nil {
			t.Fatal(err)
		}
		for range 2 {
			if got, err := stores[1].Get(t.Context(), "k"); string(got) != want || err != nil {
				t.Fatalf("Get gave %.10q, %v; want %.10q", got, err, want)
			}
		}
		stores[0].Close()
	}
	if err := stores[1].Set(t.Context(), "k", nil); !errors.Is(err, errNotRankZero) {
		t.Errorf("Set on rank 1 gave %v", err)
	}
}

func TestRelayNeedsItsSecret(t *testing.T) {
	var r relay
	r.values.Store("k", []byte("value"))
	at, err := r.listen(t.Context(), Network{Ifname: "lo"})
	if err != nil {
		t.Fatal(err)
	}
	if got, err := at.get(t.Context(), "k"); string(got) != "value" {
		t.Fatalf("with the secret: %q, %v", got, err)
	}
	at.Secret = make([]byte, len(at.Secret))
	if got, err := at.get(brief(t), "k"); got != nil || err == nil {
		t.Errorf("without it: %q, %v", got, err)
	}
}

// A store of before PyTorch 2.2 hangs up on the greeting. This one holds "v" under every key.
func TestOldTCPStore(t *testing.T) {
	store := serve(t, func(conn net.Conn) {
		for op := []byte{0}; ; {
			if _, err := conn.Read(op); err != nil || op[0] == 0 {
				return
			}
			arguments := map[byte]int64{2: 8 + 6, 5: 8 + 8 + 6}[op[0]]
			_, _ = io.CopyN(io.Discard, conn, arguments)
			_, _ = io.WriteString(conn, map[byte]string{2: "\x01\x00\x00\x00\x00\x00\x00\x00v", 5: "\x00", 6: strings.Repeat("\x00", 8)}[op[0]])
		}
	})
	if got, err := store.Get(t.Context(), "k"); string(got) != "v" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestPMILeavesOtherDescriptorsAlone(t *testing.T) {
	file, err := os.Open(os.DevNull)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := pmiBroadcast(int(file.Fd()), 1)(nil); err == nil || !strings.Contains(err.Error(), "PMI_FD") {
		t.Errorf("got %v, want an error about PMI_FD", err)
	}
	if err := file.Close(); err != nil {
		t.Error(err)
	}
}

const pmiOpening = "cmd=response_to_init rc=0\ncmd=maxes vallen_max=17\ncmd=my_kvsname kvsname=kvs\n"

func talkPMI(replies string, rank int, value []byte) (got []byte, sent string, err error) {
	var w bytes.Buffer
	got, err = newPMI(struct {
		io.Reader
		io.Writer
	}{strings.NewReader(replies), &w}).broadcast(rank, value)
	return got, w.String(), err
}

func TestPMICutsLongValues(t *testing.T) {
	replies := pmiOpening + "cmd=put_result rc=0\ncmd=put_result rc=0\ncmd=barrier_out\ncmd=finalize_ack\n"
	_, sent, err := talkPMI(replies, 0, []byte("a b c d e"))
	want := "key=weft-0 value=6120622063206420\ncmd=put kvsname=kvs key=weft-1 value=65.\ncmd=barrier_in\ncmd=finalize\n"
	if err != nil || !strings.HasSuffix(sent, want) {
		t.Errorf("sent %q, %v; want it to end in %q", sent, err, want)
	}
}

func TestPMIRefusal(t *testing.T) {
	_, _, err := talkPMI(pmiOpening+"cmd=barrier_out\ncmd=get_result rc=1 msg=key_not_found\n", 1, nil)
	if err == nil || !strings.Contains(err.Error(), "key_not_found") {
		t.Errorf("got %v, want the launcher's reason", err)
	}
}

func FuzzPMI(f *testing.F) {
	f.Add(pmiOpening + "cmd=barrier_out\ncmd=get_result value=61\ncmd=get_result value=62.\ncmd=finalize_ack\n")
	f.Fuzz(func(t *testing.T, replies string) {
		if got, sent, err := talkPMI(replies, 1, nil); err == nil && (len(got) > maxValue || !strings.HasSuffix(sent, "cmd=finalize\n")) {
			t.Errorf("success with %d bytes after sending %q", len(got), sent)
		}
	})
}
