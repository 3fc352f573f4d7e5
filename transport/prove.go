package transport

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
)

// ErrWrongKey says that the other end of a connection is not the link's peer.
var ErrWrongKey = errors.New("the other end does not hold the link's key")

// Prove has the two ends of a new connection show each other that they hold the
// link's key, without sending it. Both call it, and it reads no further than the
// proof. If ctx ends first, it closes conn. It does not protect later bytes.
func (l *Link) Prove(ctx context.Context, conn io.ReadWriteCloser) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() }) // the error below says why
	err := l.prove(conn)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("proving the connection to %s: %w", l.Peer, err)
	}
	return nil
}

func (l *Link) prove(conn io.ReadWriter) error {
	// Fresh challenges keep a recorded proof from passing, and the role keeps an echo from it.
	challenge := make([]byte, sha256.Size)
	_, _ = rand.Read(challenge) // it never fails
	theirs, err := l.swap(conn, challenge)
	if err != nil {
		return err
	}
	proof := func(first bool, asked, own []byte) []byte {
		mac := hmac.New(sha256.New, l.Key[:])
		fmt.Fprintf(mac, "weft link proof %t %x %x", first, asked, own)
		return mac.Sum(nil)
	}
	answer, err := l.swap(conn, proof(l.First, theirs, challenge))
	if err == nil && !hmac.Equal(answer, proof(!l.First, challenge, theirs)) {
		return ErrWrongKey
	}
	return err
}

// swap exchanges messages of one length, in an order that needs no buffering.
func (l *Link) swap(conn io.ReadWriter, mine []byte) (theirs []byte, err error) {
	theirs = make([]byte, len(mine))
	if l.First {
		_, err = conn.Write(mine)
	}
	if err == nil {
		_, err = io.ReadFull(conn, theirs)
	}
	if err == nil && !l.First {
		_, err = conn.Write(mine)
	}
	return theirs, err
}
