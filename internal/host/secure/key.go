package secure

import (
	"crypto/hkdf"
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
//
// It is HKDF-Extract with the parent as the salt, as in TLS 1.3's key schedule.
// The result must not change: two releases need the same rendezvous key to get
// as far as comparing their versions.
func Derive(parent Key, label string, numbers ...uint64) Key {
	input := binary.LittleEndian.AppendUint64(nil, uint64(len(label)))
	input = append(input, label...)
	for _, n := range numbers {
		input = binary.LittleEndian.AppendUint64(input, n)
	}
	key, _ := hkdf.Extract(sha256.New, input, parent[:]) // only GODEBUG=fips140=only can refuse, for a label under 6 bytes
	return Key(key)
}
