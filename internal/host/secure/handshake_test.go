package secure

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"time"
)

// echoServer admits holders of key who claim "member", and sends the claim back.
func echoServer(t *testing.T, key Key) (dial func() net.Conn) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := Serve(l, ServerConfig{
		Lookup: func(claim []byte) (Key, bool) { return key, string(claim) == "member" },
		Admit: func(conn net.Conn, claim []byte) {
			_, _ = conn.Write(claim)
			_ = conn.Close()
		},
	})
	t.Cleanup(func() { _ = s.Close() })
	return func() net.Conn {
		conn, err := net.Dial("tcp", l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
}

func TestOnlyHoldersOfTheKeyPass(t *testing.T) {
	key := NewKey()
	dial := echoServer(t, key)
	for _, c := range []struct {
		key          Key
		claim, reply string
		want         error
	}{
		{key, "member", "member", nil},
		{NewKey(), "member", "", ErrWrongKey},
		{key, "other", "", ErrUnknown},
	} {
		conn := dial()
		if err := Prove(t.Context(), conn, c.key, []byte(c.claim)); !errors.Is(err, c.want) {
			t.Errorf("claim %q: got %v, want %v", c.claim, err, c.want)
		}
		if got, _ := io.ReadAll(conn); string(got) != c.reply {
			t.Errorf("claim %q: then read %q, want %q", c.claim, got, c.reply)
		}
	}
}

type recorder struct {
	net.Conn
	read, written bytes.Buffer
}

func (r *recorder) Read(p []byte) (int, error)  { return io.TeeReader(r.Conn, &r.read).Read(p) }
func (r *recorder) Write(p []byte) (int, error) { return io.MultiWriter(r.Conn, &r.written).Write(p) }

func playback(b []byte) io.ReadWriter {
	return struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(b), io.Discard}
}

func TestRecordingHoldsNoKeyAndCannotBeReplayed(t *testing.T) {
	key := NewKey()
	dial := echoServer(t, key)
	r := &recorder{Conn: dial()}
	if err := Prove(t.Context(), r, key, []byte("member")); err != nil {
		t.Fatal(err)
	}
	if bytes.Contains(r.read.Bytes(), key[:8]) || bytes.Contains(r.written.Bytes(), key[:8]) {
		t.Error("the key was sent")
	}
	if _, err := verify(playback(r.written.Bytes()), func([]byte) (Key, bool) { return key, true }); !errors.Is(err, ErrWrongKey) {
		t.Errorf("replayed dialler: %v", err)
	}
	if err := prove(playback(r.read.Bytes()), key, []byte("member")); !errors.Is(err, ErrWrongKey) {
		t.Errorf("replayed listener: %v", err)
	}
}

func TestStraysAreBoundedAndMembersStillPass(t *testing.T) {
	key := NewKey()
	dial := echoServer(t, key)
	first := dial()
	for i := range 2 * maxPending {
		_, _ = dial().Write([]byte("weft123")[:i%8])
	}
	_, _ = dial().Write([]byte("GET / HTTP/1.1\r\n\r\n"))
	ctx, cancel := context.WithTimeout(t.Context(), handshakeTimeout/2)
	defer cancel()
	if err := Prove(ctx, dial(), key, []byte("member")); err != nil {
		t.Fatal(err)
	}
	_ = first.SetDeadline(time.Now().Add(handshakeTimeout / 2))
	if _, err := io.ReadAll(first); err != nil {
		t.Errorf("the oldest stray was not pushed out: %v", err)
	}
}

func TestHandshakeHonoursItsContext(t *testing.T) {
	a, _ := net.Pipe()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if err := Prove(ctx, a, Key{}, nil); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Prove: %v", err)
	}
}

func TestDerivedKeysDifferAndAreStable(t *testing.T) {
	k := FromToken("t")
	keys := []Key{k, FromToken(""), Derive(k, "a"), Derive(k, "b"), Derive(k, "a", 0), Derive(k, "a\x00\x00\x00\x00\x00\x00\x00\x00")}
	if got := fmt.Sprintf("%x", Derive(k, "a", 1)); got != "814a81764faf02bf64632dc6fca420dd00d9b43a8d3244bf649fb81763e150a3" {
		t.Errorf("got %s: another release would report a wrong token in place of the version", got)
	}
	seen := map[Key]bool{}
	for i, key := range keys {
		if seen[key] {
			t.Errorf("key %d repeats an earlier one", i)
		}
		seen[key] = true
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add(append([]byte(magic), make([]byte, 100)...))
	f.Add(append([]byte(magic), bytes.Repeat([]byte{1}, 100)...))
	key := NewKey()
	f.Fuzz(func(t *testing.T, b []byte) {
		if _, err := verify(playback(b), func([]byte) (Key, bool) { return key, true }); err == nil {
			t.Error("a dialler passed without the key")
		}
		if prove(playback(b), key, nil) == nil {
			t.Error("a listener passed without the key")
		}
	})
}
