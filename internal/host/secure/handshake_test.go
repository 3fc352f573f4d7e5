package secure

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"
)

const member = "a member's claim"

// serve admits holders of key who claim to be a member, and returns where.
func serve(t *testing.T, key Key, cfg ServerConfig) Target {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	cfg.Lookup = func(claim []byte) (Key, bool) { return key, string(claim) == member }
	s := Serve(l, cfg)
	t.Cleanup(func() { _ = s.Close() })
	return Target{Addrs: []netip.AddrPort{l.Addr().(*net.TCPAddr).AddrPort()}, Key: key, Claim: []byte(member)}
}

// echoClaim sends the claim back.
var echoClaim = ServerConfig{Admit: func(conn net.Conn, claim []byte) {
	_, _ = conn.Write(claim)
	_ = conn.Close()
}}

func connect(t *testing.T, to Target) net.Conn {
	conn, err := Connect(t.Context(), to.Addrs[0].String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestOnlyHoldersOfTheKeyPass(t *testing.T) {
	target := serve(t, NewKey(), echoClaim)
	if _, err := proveTLS(connect(t, target), NewKey(), target.Claim); !errors.Is(err, ErrWrongKey) {
		t.Errorf("another key: %v", err)
	}
	if _, err := proveTLS(connect(t, target), target.Key, nil); !errors.Is(err, ErrUnknown) {
		t.Errorf("another claim: %v", err)
	}
	if err := Prove(t.Context(), connect(t, target), target.Key, target.Claim); err == nil {
		t.Error("a dialler passed without TLS")
	}
	conn, err := proveTLS(connect(t, target), target.Key, target.Claim)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(conn); string(got) != member || err != nil {
		t.Errorf("read %q: %v", got, err)
	}
}

type recorder struct {
	net.Conn
	read, written bytes.Buffer
}

func (r *recorder) Read(p []byte) (int, error)  { return io.TeeReader(r.Conn, &r.read).Read(p) }
func (r *recorder) Write(p []byte) (int, error) { return io.MultiWriter(r.Conn, &r.written).Write(p) }

// playback is a connection whose other end says what it is given, and hears nothing.
type playback struct {
	net.Conn
	said *bytes.Reader
}

func play(b []byte) net.Conn                  { return playback{said: bytes.NewReader(b)} }
func (p playback) Read(b []byte) (int, error) { return p.said.Read(b) }
func (playback) Write(b []byte) (int, error)  { return len(b), nil }

func onlyKey(key Key) ServerConfig {
	return ServerConfig{Lookup: func([]byte) (Key, bool) { return key, true }}
}

func TestRecordingShowsNothingAndCannotBeReplayed(t *testing.T) {
	target := serve(t, NewKey(), echoClaim)
	r := &recorder{Conn: connect(t, target)}
	conn, err := proveTLS(r, target.Key, target.Claim)
	if err != nil {
		t.Fatal(err)
	}
	_, _ = io.ReadAll(conn)
	proof := sign(target.Key, "dial", conn.challenge(), target.Claim)
	for name, secret := range map[string][]byte{"key": target.Key[:], "claim": target.Claim, "challenge": conn.challenge(), "proof": proof} {
		if bytes.Contains(r.read.Bytes(), secret[:8]) || bytes.Contains(r.written.Bytes(), secret[:8]) {
			t.Errorf("the %s was sent in the clear", name)
		}
	}
	if _, err := onlyKey(target.Key).handshake(play(r.written.Bytes())); err == nil {
		t.Error("a replayed dialler passed")
	}
	if _, err := proveTLS(play(r.read.Bytes()), target.Key, target.Claim); err == nil {
		t.Error("a replayed listener passed")
	}
}

func TestAProofHoldsOnlyInItsOwnSession(t *testing.T) {
	target := serve(t, NewKey(), echoClaim)
	var sessions [2]*Conn
	for i := range sessions {
		socket := connect(t, target)
		_, err := readGreeting(socket)
		if err == nil {
			sessions[i], err = startTLS(socket, true, nil)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	for i, want := range []error{nil, ErrWrongKey} {
		if err := prove(sessions[i], sessions[0].challenge(), target.Key, target.Claim); !errors.Is(err, want) {
			t.Errorf("the first session's proof in session %d: got %v, want %v", i, err, want)
		}
	}
}

func TestGreetingsAreToldApart(t *testing.T) {
	for greeting, want := range map[string]error{
		"SSH-": ErrNotWeft, "well, hello to you too": ErrNotWeft, "weft0123456789abcdef": ErrNoTLS,
		"wEft TLS 1.301234567": ErrDamaged, "weft TLS 0.301234567": ErrDamaged,
	} {
		if _, err := proveTLS(play([]byte(greeting)), Key{}, nil); !errors.Is(err, want) {
			t.Errorf("%q: got %v, want %v", greeting, err, want)
		}
	}
}

func TestStraysAreBoundedAndMembersStillPass(t *testing.T) {
	target := serve(t, NewKey(), echoClaim)
	first := connect(t, target)
	for i := range 2 * maxPending {
		_, _ = connect(t, target).Write([]byte("\x00\x01\xff\xfeabc")[:i%8])
	}
	_, _ = connect(t, target).Write([]byte("GET / HTTP/1.1\r\n\r\n"))
	target.HandshakeTimeout = handshakeTimeout / 2
	conn, _, err := Dial(t.Context(), target)
	if err != nil {
		t.Fatal(err)
	}
	_ = conn.Close()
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
	hello := &recorder{Conn: play(newGreeting(tlsMagic))}
	_, _ = proveTLS(hello, Key{}, nil)
	f.Add(hello.written.Bytes())
	answer := &recorder{Conn: play(hello.written.Bytes())}
	_, _ = onlyKey(Key{}).handshake(answer)
	f.Add(answer.written.Bytes())
	key := NewKey()
	server := onlyKey(key)
	server.RefuseNoTLS = func(net.Conn, Key) {}
	server.NoTLSKeys = []Key{key}
	f.Fuzz(func(t *testing.T, b []byte) {
		if _, err := server.handshake(play(b)); err == nil {
			t.Error("a dialler passed without the key")
		}
		if _, err := proveTLS(play(b), key, nil); err == nil || provePlain(play(b), key, nil) == nil {
			t.Error("a listener passed without the key")
		}
	})
}
