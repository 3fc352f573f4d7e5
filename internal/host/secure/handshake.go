// Package secure makes connections whose two ends have proved that they hold the
// same key, without sending it: [Dial] on one side, and [Serve] on the other.
//
// Over TCP the exchange is:
//
//	listener: magic, TLS marker, nonce
//	both:     a TLS 1.3 handshake, which covers all that follows; see frames
//	dialler:  claim length, claim, proof
//	listener: verdict, proof
//	dialler:  a probe of the path's MTU, which the listener answers
//
// The claim tells the listener which key to use. A proof is an HMAC over the
// role, a challenge and the claim. The challenge is exported from the TLS session,
// so someone in the middle, who has one session with each end, cannot pass a proof
// on. The dialler goes first, so a stranger who connects learns nothing to guess
// a weak token against. Neither end reads past the exchange. This format never
// changes: versions are compared after it.
//
// A Unix socket needs no TLS. There each end sends magic and a nonce, and the two
// greetings are the challenge.
package secure

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/host/forkfd"
)

// maxClaim is the longest claim, in bytes.
const maxClaim = 255

const (
	magic        = "weft"
	tlsMagic     = magic + " TLS 1.3"
	greetingSize = 20
	proofSize    = len(Key{})
)

const (
	verdictAccepted byte = iota + 1
	verdictUnknown
	verdictWrongKey
)

// Why the other end is not the one wanted. Any other error comes from the
// connection itself, and is worth another try.
var (
	ErrNotWeft  = errors.New("the other end does not speak weft's protocol")
	ErrNoTLS    = errors.New("the other end has an earlier protocol version, without TLS (run one release of weft everywhere)")
	ErrUnknown  = errors.New("the listener does not expect this connection")
	ErrWrongKey = errors.New("the two ends hold different secrets")
)

// WrongKeyError is ErrWrongKey as a listener has it.
type WrongKeyError struct{ Claim []byte }

func (e *WrongKeyError) Error() string { return ErrWrongKey.Error() }
func (e *WrongKeyError) Unwrap() error { return ErrWrongKey }

// Rejected reports whether err says that another program, job or rank has the port.
func Rejected(err error) bool {
	return errors.Is(err, ErrNotWeft) || errors.Is(err, ErrNoTLS) || errors.Is(err, ErrUnknown) || errors.Is(err, ErrWrongKey)
}

// Lookup returns the key that a claim must be proved with. The claim is not yet
// authenticated.
type Lookup func(claim []byte) (key Key, ok bool)

// Prove runs the dialler's side without TLS, as on a Unix socket. Whoever records
// it can test guesses at key. After an error the caller closes conn.
func Prove(ctx context.Context, conn net.Conn, key Key, claim []byte) error {
	forkfd.Mark(conn)
	return WithContext(ctx, conn, func() error { return provePlain(conn, key, claim) })
}

func provePlain(conn io.ReadWriter, key Key, claim []byte) error {
	theirs, err := readGreeting(conn)
	if err != nil {
		return err
	}
	ours := newGreeting(magic)
	if _, err := conn.Write(ours); err != nil {
		return err
	}
	return prove(conn, slices.Concat(theirs, ours), key, claim)
}

func proveTLS(socket net.Conn, key Key, claim []byte) (*Conn, error) {
	began := time.Now()
	greeting, err := readGreeting(socket)
	if err != nil {
		return nil, err
	}
	if matching(greeting, tlsMagic) != len(tlsMagic) {
		return nil, whyNotTLS(greeting)
	}
	conn, err := startTLS(socket, true, nil)
	if err != nil {
		return nil, err
	}
	conn.key = key
	if err := prove(conn, conn.challenge(), key, claim); err != nil {
		return nil, err
	}
	return conn, conn.probe(time.Since(began))
}

// whyNotTLS tells a damaged greeting, which is nearly right, from that of an
// earlier release, which has random bytes after the magic.
func whyNotTLS(greeting []byte) error {
	switch {
	case matching(greeting, tlsMagic) >= len(tlsMagic)*2/3:
		return ErrDamaged
	case matching(greeting, magic) == len(magic):
		return ErrNoTLS
	}
	return ErrNotWeft
}

// prove sends the dialler's proof, and checks the listener's.
func prove(conn io.ReadWriter, challenge []byte, key Key, claim []byte) error {
	if len(claim) > maxClaim {
		return fmt.Errorf("a claim of %d bytes is over the limit of %d", len(claim), maxClaim)
	}
	if _, err := conn.Write(slices.Concat([]byte{byte(len(claim))}, claim, sign(key, "dial", challenge, claim))); err != nil {
		return err
	}
	var answer [1 + proofSize]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil {
		return err
	}
	switch {
	case answer[0] == verdictUnknown:
		return ErrUnknown
	case answer[0] != verdictAccepted || !hmac.Equal(answer[1:], sign(key, "take", challenge, claim)):
		return ErrWrongKey
	}
	return nil
}

// verify checks the dialler's proof against each key that its claim may use, and
// sends the listener's.
func verify(conn io.ReadWriter, challenge []byte, keysOf func(claim []byte) []Key) (claim []byte, key Key, err error) {
	var size [1]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return nil, key, err
	}
	n := int(size[0])
	rest := make([]byte, n+proofSize)
	if _, err := io.ReadFull(conn, rest); err != nil {
		return nil, key, err
	}
	claim = rest[:n:n]

	var answer [1 + proofSize]byte
	keys := keysOf(claim)
	proved := slices.IndexFunc(keys, func(k Key) bool { return hmac.Equal(rest[n:], sign(k, "dial", challenge, claim)) })
	switch {
	case len(keys) == 0:
		answer[0] = verdictUnknown
		err = ErrUnknown
	case proved < 0:
		answer[0] = verdictWrongKey
		err = &WrongKeyError{claim}
	default:
		key = keys[proved]
		answer[0] = verdictAccepted
		copy(answer[1:], sign(key, "take", challenge, claim))
	}
	_, writeErr := conn.Write(answer[:])
	return claim, key, cmp.Or(err, writeErr)
}

func sign(key Key, role string, challenge, claim []byte) []byte {
	h := hmac.New(sha256.New, key[:])
	h.Write(slices.Concat([]byte(role), challenge, claim))
	return h.Sum(nil)
}

// newGreeting fills up prefix with a nonce.
func newGreeting(prefix string) []byte {
	b := make([]byte, greetingSize)
	_, _ = rand.Read(b[copy(b, prefix):]) // never fails
	return b
}

// readGreeting gives up early on another program, which may send less than a
// greeting and wait. It leaves a magic that may only be damaged to its caller.
func readGreeting(r io.Reader) ([]byte, error) {
	b := make([]byte, greetingSize)
	n, err := io.ReadAtLeast(r, b, len(magic))
	if err != nil {
		return nil, err
	}
	if matching(b, magic) < len(magic)/2 {
		return nil, ErrNotWeft
	}
	_, err = io.ReadFull(r, b[n:])
	return b, err
}

// matching counts the places where b begins as want does.
func matching(b []byte, want string) (count int) {
	for i := range len(want) {
		if b[i] == want[i] {
			count++
		}
	}
	return count
}
