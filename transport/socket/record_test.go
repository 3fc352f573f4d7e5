package socket

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

// ProtectLoopback has loopback treated as a network until the test ends.
func ProtectLoopback(tb testing.TB) {
	usePlainInHost = false
	tb.Cleanup(func() { usePlainInHost = true })
}

// NeverSplice has long messages copied until the test ends.
func NeverSplice(tb testing.TB) {
	useVmsplice = false
	tb.Cleanup(func() { useVmsplice = true })
}

// envFor returns what gives connections on loopback the protection.
func envFor(tb testing.TB, p protection) *transport.Env {
	env := &transport.Env{Loopback: true}
	switch p {
	case checksummed:
		ProtectLoopback(tb)
		env.Encrypt = transport.EncryptOff
	case encrypted:
		env.Encrypt = transport.EncryptAlways
	}
	return env
}

func protectedPair(t *testing.T, p protection, opts Options) (a, b *conn) {
	t.Helper()
	x, y := transporttest.Pair(t, New(opts), transporttest.Options{Env: envFor(t, p)})
	a, b = x.(*conn), y.(*conn)
	if got := a.currentSession().control.sealer.protection; got != p {
		t.Fatalf("the protection is %v, want %v", got, p)
	}
	return a, b
}

func (c *conn) currentSession() *session {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), hung)
	defer cancel()
	if wait.Until(ctx, func() (bool, error) { return done(), nil }) != nil {
		t.Fatalf("waiting for %s", what)
	}
}

// connectEnds connects two endpoints on loopback, each with its own setting and claim.
func connectEnds(t *testing.T, settings [2]transport.Encryption, sameHost [2]bool) (ends [2]transport.Conn, errs [2]error) {
	here, there := net.Pipe()
	var endpoints [2]transport.Endpoint
	for i := range endpoints {
		e, err := New(Options{}).Open(t.Context(), transport.Env{Loopback: true, Encrypt: settings[i], Log: slog.New(slog.DiscardHandler)})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = e.Close() })
		endpoints[i] = e
	}
	testrank.Each(2, func(i int) {
		link := transport.Link{Side: []net.Conn{here, there}[i], First: i == 0, SameHost: sameHost[i]}
		ends[i], errs[i] = endpoints[i].Connect(t.Context(), link)
	})
	return ends, errs
}

func TestProtectionFollowsTheSetting(t *testing.T) {
	for _, tc := range []struct {
		setting  transport.Encryption
		sameHost [2]bool
		want     protection
	}{
		{transport.EncryptAuto, [2]bool{true, true}, unprotected},
		{transport.EncryptAuto, [2]bool{false, false}, encrypted},
		{transport.EncryptAuto, [2]bool{true, false}, encrypted},
		{transport.EncryptAuto, [2]bool{false, true}, encrypted},
		{transport.EncryptAlways, [2]bool{true, true}, encrypted},
		{transport.EncryptOff, [2]bool{true, true}, unprotected},
		{transport.EncryptOff, [2]bool{false, false}, checksummed},
	} {
		ends, errs := connectEnds(t, [2]transport.Encryption{tc.setting, tc.setting}, tc.sameHost)
		if err := errors.Join(errs[:]...); err != nil {
			t.Fatal(err)
		}
		mustSend(t, ends[0], pattern(1, 10))
		mustRecv(t, ends[1], pattern(1, 10))
		for _, end := range ends {
			if got := end.(*conn).currentSession().streams[0].out.codec.protection; got != tc.want {
				t.Errorf("%v, with the claims %v: got %v, want %v", tc.setting, tc.sameHost, got, tc.want)
			}
		}
	}
}

func TestEndsThatDifferDoNotConnect(t *testing.T) {
	_, errs := connectEnds(t, [2]transport.Encryption{transport.EncryptAuto, transport.EncryptOff}, [2]bool{})
	for i, err := range errs {
		if _, ok := errors.AsType[*transport.SettingError](err); !ok || !strings.Contains(err.Error(), "WEFT_ENCRYPT") {
			t.Errorf("end %d: got %v, want an error that names the setting", i, err)
		}
	}
}

// The messages are zeros, so what crosses is the cipher's key stream: a key and a
// nonce that were used twice would show as a block that came twice.
func TestNoNonceIsUsedTwice(t *testing.T) {
	const size, messages, resets = 2048, 3, 8
	a, b := protectedPair(t, encrypted, Options{Streams: 2})
	for range messages {
		mustSend(t, a, make([]byte, size))
		mustSend(t, b, make([]byte, size))
	}
	blocks, keys := map[[16]byte]bool{}, map[secure.Key]bool{}
	for round := range resets {
		for _, c := range []*conn{a, b} {
			crossed := make([]byte, messages*(framing+size))
			var s *session
			await(t, "the messages to be sent again", func() bool {
				c.mu.Lock()
				defer c.mu.Unlock()
				s = c.session
				if s == nil || keys[s.control.sealer.key] {
					return false
				}
				n, _, _ := unix.Recvfrom(s.streams[0].fd, crossed, unix.MSG_PEEK)
				return n == len(crossed)
			})
			for block := range slices.Chunk(crossed, 16) {
				if blocks[[16]byte(block)] {
					t.Fatalf("after %d resets, %x crossed again", round, block)
				}
				blocks[[16]byte(block)] = true
			}
			for _, key := range []secure.Key{s.control.sealer.key, s.streams[0].out.codec.key, s.streams[1].out.codec.key} {
				if keys[key] {
					t.Fatalf("after %d resets, two streams have had one key", round)
				}
				keys[key] = true
			}
		}
		dropBoth(a, b)
	}
	for range messages {
		mustRecv(t, a, make([]byte, size))
		mustRecv(t, b, make([]byte, size))
	}
}

// dropBoth loses what is on its way, before either end can read it from an ended session.
func dropBoth(a, b *conn) {
	for _, c := range []*conn{a, b} {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.drop()
		c.startRepair()
	}
}

func newCodec(tb testing.TB, p protection) (c codec) {
	if err := c.init(p, secure.Key{1}); err != nil {
		tb.Fatal(err)
	}
	return c
}

func TestAWornKeyIsReplaced(t *testing.T) {
	sealer, opener := newCodec(t, encrypted), newCodec(t, encrypted)
	first := sealer.key
	sealer.used, opener.used = keyLifetime-1, keyLifetime-1
	for i := range 3 {
		record := sealer.seal(nil, []byte("data"))
		if err := opener.open(record, record); err != nil || string(record[:4]) != "data" {
			t.Fatalf("record %d: %q, %v", i, record, err)
		}
		if replaced := sealer.key != first; replaced != (i > 0) {
			t.Errorf("record %d: the key was replaced: %v", i, replaced)
		}
	}
}

func TestARecordOutOfPlaceFailsItsCheck(t *testing.T) {
	for _, p := range []protection{checksummed, encrypted} {
		sealer, opener := newCodec(t, p), newCodec(t, p)
		record := sealer.seal(nil, []byte("data"))
		out := make([]byte, 4)
		if first, again := opener.open(out, record), opener.open(out, record); first != nil || !errors.Is(again, errDamaged) {
			t.Errorf("%v: got %v, and %v for the same record again", p, first, again)
		}
	}
}

// sealPiece returns what a stream carries for a message.
func sealPiece(tb testing.TB, p protection, body []byte) (stream []byte) {
	out := outgoing{codec: newCodec(tb, p), sealed: loan{pool: new(recordPool)}}
	out.begin(&header{size: uint64(len(body)), span: uint32(len(body)), length: uint32(len(body))}, body)
	for {
		stream = slices.Concat(stream, out.head, out.body, out.tail)
		if len(out.rest) == 0 {
			return stream
		}
		out.body, out.tail = nil, nil
		out.nextRecord(out.buf[:0])
	}
}

var errStarved = errors.New("the reader waits for bytes that will never come")

// openPiece reads a message into body from a stream that arrives so many bytes at a time.
func openPiece(t *testing.T, in *incoming, stream []byte, atATime int, body []byte) error {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, fd := range fds {
		defer closeFD(fd)
		_ = unix.SetNonblock(fd, true)
	}
	for {
		var sent int
		if len(stream) > 0 {
			sent, _ = send(fds[1], stream[:min(atATime, len(stream))])
			stream = stream[sent:]
		}
		var done, moved bool
		if in.parsed {
			done, moved, err = in.step(fds[0])
		} else {
			moved, err = in.readHeader(fds[0], len(body))
			if in.parsed && int(in.length) != len(body) {
				t.Fatalf("a header of %d bytes passed for one of %d", in.length, len(body))
			}
			in.begin(body)
		}
		switch {
		case done || err != nil:
			return err
		case !moved && sent == 0:
			return errStarved
		}
	}
}

// checkDamage sends a message with mask laid over the stream from an offset on.
func checkDamage(t *testing.T, p protection, checkFirst bool, size, atATime, at int, mask []byte) {
	t.Helper()
	want := pattern(3, size)
	sound := sealPiece(t, p, want)
	stream := slices.Clone(sound)
	for i, bits := range mask {
		stream[(at+i)%len(stream)] ^= bits
	}
	in := &incoming{
		codec: newCodec(t, p), checkFirst: checkFirst,
		buf: make([]byte, minReadAhead), budget: new(budget), staged: loan{pool: new(recordPool)},
	}
	got := make([]byte, size)
	err := openPiece(t, in, stream, atATime, got)
	switch intact := bytes.Equal(stream, sound); {
	case intact && (err != nil || !bytes.Equal(got, want)):
		t.Fatalf("%v: a sound message of %d bytes arrived wrong: %v", p, size, err)
	case !intact && !errors.Is(err, errDamaged):
		t.Fatalf("%v: with %x at %d in a message of %d bytes, got %v", p, mask, at, size, err)
	}
	for i := range got {
		if checkFirst && got[i] != 0 && got[i] != want[i] {
			t.Fatalf("%v: byte %d reached the buffer before its check", p, i)
		}
	}
}

func TestEveryFlippedBitIsCaught(t *testing.T) {
	const size = 20
	for _, p := range []protection{checksummed, encrypted} {
		for bit := range 8 * (headerSize + size + 2*p.tagSize()) {
			checkDamage(t, p, bit%2 == 0, size, 1+bit%100, bit/8, []byte{1 << (bit % 8)})
		}
	}
}

// FuzzRecords plays a network that changes bytes, and cuts the stream anywhere.
func FuzzRecords(f *testing.F) {
	for i, size := range []uint32{0, 1, joinLimit + 1, minReadAhead, recordSize - 1, recordSize, recordSize + 1, 2*recordSize + 5} {
		for mode := range byte(4) {
			f.Add(mode, size, uint16(1+i*997), uint32(0), []byte{})
			f.Add(mode, size, uint16(65535), size+headerSize, []byte{0x10})
			f.Add(mode, size, uint16(4099), size/2+100, []byte{0xff, 0, 1})
		}
	}
	f.Fuzz(func(t *testing.T, mode byte, size uint32, atATime uint16, at uint32, mask []byte) {
		size %= 3 * recordSize
		checkDamage(t, checksummed+protection(mode&1), mode&2 != 0, int(size), 1+int(atATime)+int(size>>10), int(at), mask)
	})
}
