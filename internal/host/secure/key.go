package secure

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
)

// Key is a shared secret.
type Key = [32]byte

// NewKey returns a random key.
func NewKey() Key {
	var k Key
	_, _ = rand.Read(k[:]) // never fails
	return k
}

// FromToken turns a job token, which may be empty, into a key.
func FromToken(token string) Key { return Derive(Key{}, "token "+token) }

// Derive makes a key for one purpose. It tells nothing about its parent, or
// about keys with another label or other numbers.
func Derive(parent Key, label string, numbers ...uint64) Key {
	b := binary.LittleEndian.AppendUint64(nil, uint64(len(label)))
	b = append(b, label...)
	for _, n := range numbers {
		b = binary.LittleEndian.AppendUint64(b, n)
	}
	return sign(parent, b)
}

func sign(key Key, parts ...[]byte) Key {
	h := hmac.New(sha256.New, key[:])
	for _, p := range parts {
		h.Write(p)
	}
	return Key(h.Sum(nil))
}
