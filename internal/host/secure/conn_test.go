package secure

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
	"testing"
	"time"
)

// pair returns the two ends of a proved connection.
func pair(t *testing.T, key Key) (dialled, admitted net.Conn) {
	conns := make(chan net.Conn, 1)
	dialled, _, err := Dial(t.Context(), serve(t, key, ServerConfig{Admit: func(conn net.Conn, _ []byte) { conns <- conn }}))
	if err != nil {
		t.Fatal(err)
	}
	admitted = <-conns
	for _, conn := range []net.Conn{dialled, admitted} {
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		t.Cleanup(func() { _ = conn.Close() })
	}
	return dialled, admitted
}

func TestUnwrapLosesNoByteAndGivesFreshKeys(t *testing.T) {
	key := NewKey()
	seen := map[Key]bool{key: true}
	for direction := range 2 {
		from, to := pair(t, key)
		if direction == 1 {
			from, to = to, from
		}
		_, _ = from.Write([]byte("sealed"))
		socket, sender := Unwrap(from)
		_, _ = socket.(*net.TCPConn).Write([]byte("raw"))
		_ = socket.Close()

		sealed := make([]byte, 100)
		n, _ := to.Read(sealed)
		socket, receiver := Unwrap(to)
		if raw, err := io.ReadAll(socket); string(sealed[:n]) != "sealed" || string(raw) != "raw" {
			t.Errorf("read %q and then %q: %v", sealed[:n], raw, err)
		}
		if sender.Send != receiver.Receive || sender.Receive != receiver.Send {
			t.Error("the ends' keys do not pair up")
		}
		seen[sender.Send], seen[sender.Receive] = true, true
	}
	if len(seen) != 5 {
		t.Error("a key repeats")
	}
}

func TestWriteNowNeverWaitsAndKeepsOrder(t *testing.T) {
	from, to := pair(t, NewKey())
	sent := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	conn := from.(*Conn)
	_ = conn.NetConn().(*net.TCPConn).SetWriteBuffer(64 << 10)
	if rest := conn.WriteNow(sent[:100]); len(rest) > 0 {
		t.Errorf("an empty socket left %d bytes", len(rest))
	}
	rest := conn.WriteNow(conn.WriteNow(sent[100:]))
	if len(rest) == 0 {
		t.Fatal("the socket never filled")
	}
	go func() {
		_, _ = conn.Write(rest)
		_ = conn.Close()
	}()
	if got, err := io.ReadAll(to); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("%d bytes came as %d: %v", len(sent), len(got), err)
	}
}

func TestDamageResetsTheOtherEnd(t *testing.T) {
	from, to := pair(t, NewKey())
	_, _ = from.(*Conn).NetConn().Write(bytes.Repeat([]byte{1}, headerSize))
	if _, err := to.Read(make([]byte, 1)); !errors.Is(err, ErrDamaged) {
		t.Errorf("the receiver: %v", err)
	}
	_ = to.Close()
	if _, err := from.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the sender: %v", err)
	}
}

// flipper flips one bit of the byte at an offset, counted over both directions.
type flipper struct {
	net.Conn
	offset, bit int
}

func (f *flipper) flip(p []byte) []byte {
	if f.offset >= 0 && f.offset < len(p) {
		p[f.offset] ^= 1 << f.bit
	}
	f.offset -= len(p)
	return p
}

func (f *flipper) Write(p []byte) (int, error) { return f.Conn.Write(f.flip(bytes.Clone(p))) }

func (f *flipper) Read(p []byte) (int, error) {
	n, err := f.Conn.Read(p)
	f.flip(p[:n])
	return n, err
}

func TestAFlipAnywhereIsNoRejectionAndNoStall(t *testing.T) {
	server := echoClaim
	server.Dropped = func(_ net.Addr, cause error) {
		if Rejected(cause) {
			t.Errorf("the listener: %v", cause)
		}
	}
	target := serve(t, NewKey(), server)
	random := rand.New(rand.NewPCG(1, 2))
	for offset := 0; ; offset++ {
		f := &flipper{offset: offset, bit: random.IntN(8)}
		f.Conn, _ = Connect(t.Context(), target.Addrs[0].String())
		ctx, cancel := context.WithTimeout(t.Context(), handshakeTimeout/2)
		got := make([]byte, len(member))
		err := WithContext(ctx, f, func() error {
			conn, err := proveTLS(f, target.Key, target.Claim)
			if err == nil {
				_, err = io.ReadFull(conn, got)
			}
			return err
		})
		cancel()
		_ = f.Close()
		unused := offset >= len(tlsMagic) && offset < greetingSize // the greeting's nonce
		switch {
		case f.offset >= 0 && err == nil && string(got) == member && offset > 1000:
			return // past the last byte
		case unused != (err == nil) || Rejected(err) || errors.Is(err, context.DeadlineExceeded):
			t.Fatalf("bit %d of byte %d: read %q: %v", f.bit, offset, got, err)
		}
	}
}
