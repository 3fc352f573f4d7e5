// Package secure makes connections whose two ends have proved that they hold the
// same key, without sending it: [Dial] on one side, and [Serve] on the other.
//
// The exchange is:
//
//	listener: magic, nonce
//	dialler:  magic, nonce, claim length, claim, proof
//	listener: verdict, proof
//
// The claim tells the listener which key to use. A proof is an HMAC over the
// role, both nonces and the claim. The dialler goes first, so a stranger who
// connects learns nothing to guess a weak token against. Neither end reads past
// the exchange. This format never changes: versions are compared after it.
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

	"github.com/weftccl/weft/internal/host/forkfd"
)

// maxClaim is the longest claim, in bytes.
const maxClaim = 255

const (
	magic     = "weft"
	nonceSize = 16
	proofSize = len(Key{})
)

const (
	verdictAccepted byte = iota + 1
	verdictUnknown
	verdictWrongKey
)

// Why a handshake failed. Any other error comes from the connection itself, and
// is worth another try.
var (
	ErrNotWeft  = errors.New("the other end does not speak weft's protocol")
	ErrUnknown  = errors.New("the listener does not expect this connection")
	ErrWrongKey = errors.New("the two ends hold different secrets")
)

// Rejected reports whether err says that another program, job or rank has the port.
func Rejected(err error) bool {
	return errors.Is(err, ErrNotWeft) || errors.Is(err, ErrUnknown) || errors.Is(err, ErrWrongKey)
}

// Lookup returns the key that a claim must be proved with. The claim is not yet
// authenticated.
type Lookup func(claim []byte) (key Key, ok bool)

// Prove runs the dialler's side. After an error the caller closes conn.
func Prove(ctx context.Context, conn net.Conn, key Key, claim []byte) error {
	if len(claim) > maxClaim {
		return fmt.Errorf("a claim of %d bytes is over the limit of %d", len(claim), maxClaim)
	}
	forkfd.Mark(conn)
	return WithContext(ctx, conn, func() error { return prove(conn, key, claim) })
}

func prove(conn io.ReadWriter, key Key, claim []byte) error {
	theirs, err := readGreeting(conn)
	if err != nil {
		return err
	}
	ours := newGreeting()
	proof := sign(key, []byte("dial"), theirs, ours, claim)
	msg := slices.Concat(ours, []byte{byte(len(claim))}, claim, proof[:])
	if _, err := conn.Write(msg); err != nil {
		return err
	}
	var answer [1 + proofSize]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil {
		return err
	}
	want := sign(key, []byte("take"), theirs, ours, claim)
	switch {
	case answer[0] == verdictUnknown:
		return ErrUnknown
	case answer[0] != verdictAccepted || !hmac.Equal(answer[1:], want[:]):
		return ErrWrongKey
	}
	return nil
}

func verify(conn io.ReadWriter, lookup Lookup) ([]byte, error) {
	ours := newGreeting()
	if _, err := conn.Write(ours); err != nil {
		return nil, err
	}
	theirs, err := readGreeting(conn)
	if err != nil {
		return nil, err
	}
	var size [1]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return nil, err
	}
	n := int(size[0])
	rest := make([]byte, n+proofSize)
	if _, err := io.ReadFull(conn, rest); err != nil {
		return nil, err
	}
	claim := rest[:n:n]

	var answer [1 + proofSize]byte
	key, known := lookup(claim)
	want := sign(key, []byte("dial"), ours, theirs, claim)
	switch {
	case !known:
		answer[0] = verdictUnknown
		err = ErrUnknown
	case !hmac.Equal(rest[n:], want[:]):
		answer[0] = verdictWrongKey
		err = ErrWrongKey
	default:
		answer[0] = verdictAccepted
		*(*Key)(answer[1:]) = sign(key, []byte("take"), ours, theirs, claim)
	}
	_, writeErr := conn.Write(answer[:])
	return claim, cmp.Or(err, writeErr)
}

func sign(key Key, parts ...[]byte) Key {
	h := hmac.New(sha256.New, key[:])
	h.Write(slices.Concat(parts...))
	return Key(h.Sum(nil))
}

func newGreeting() []byte {
	b := make([]byte, len(magic)+nonceSize)
	_, _ = rand.Read(b[copy(b, magic):]) // never fails
	return b
}

func readGreeting(r io.Reader) ([]byte, error) {
	b := make([]byte, len(magic)+nonceSize)
	n, err := io.ReadAtLeast(r, b, len(magic))
	if err != nil {
		return nil, err
	}
	if string(b[:len(magic)]) != magic {
		return nil, ErrNotWeft
	}
	_, err = io.ReadFull(r, b[n:])
	return b, err
}
