package vector

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/fips140"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"slices"
)

const (
	nonceSize, tagSize = 12, 16

	// Under gcmFrom, the ends of a message cost more than its middle gains. Up to gcmLimit the counter cannot wrap.
	gcmFrom, gcmLimit = 2 << 10, 1 << 30
)

var errOpen = errors.New("message authentication failed")

// gcmKey is laid out for the assembly.
//
// GHASH is computed as POLYVAL of the blocks with their bytes reversed (RFC 8452, appendix A).
type gcmKey struct {
	rounds [11]block        //nolint:unused // the assembly fills and reads it
	powers [maxBlocks]block // of the hash key, for each block of a group: the highest first
	folded [maxBlocks]block // the two halves of each, added, for Karatsuba's method
}

type block = [blockSize]byte

// gcmState is the progress of one message. Both blocks have their bytes reversed.
type gcmState struct{ counter, hash block }

type gcm struct {
	cipher.AEAD
	width
	key gcmKey
}

// NewGCM returns AES-128-GCM. Seal and Open take a dst that is the input itself or apart from it.
func NewGCM(key [16]byte) (cipher.AEAD, error) { return best.newGCM(key) }

func (w width) newGCM(key [16]byte) (cipher.AEAD, error) {
	b, err := aes.NewCipher(key[:])
	if err != nil {
		return nil, err
	}
	standard, err := cipher.NewGCM(b)
	if err != nil || w == 0 || fips140.Enabled() {
		return standard, err
	}
	g := &gcm{AEAD: standard, width: w}
	expandKey(&g.key, &key)
	var power block
	b.Encrypt(power[:], power[:])
	power = timesX(reversed(power))
	for i := w.group()/blockSize - 1; i >= 0; i-- {
		g.key.powers[i] = power
		subtle.XORBytes(g.key.folded[i][:], power[:8], power[8:])
		// Hashing a block of zeros multiplies by the first power, and needs no other.
		s := gcmState{hash: power}
		g.hashShort(&s, make([]byte, blockSize))
		power = s.hash
	}
	return g, nil
}

func reversed(b block) block {
	slices.Reverse(b[:])
	return b
}

// timesX multiplies by x in POLYVAL's field, in constant time.
func timesX(b block) block {
	low, high := binary.LittleEndian.Uint64(b[:]), binary.LittleEndian.Uint64(b[8:])
	carry := -(high >> 63)
	binary.LittleEndian.PutUint64(b[:], low<<1^carry&1)
	binary.LittleEndian.PutUint64(b[8:], high<<1^low>>63^carry&(0xc2<<56))
	return b
}

func takes(nonce []byte, length int, additional []byte) bool {
	return len(nonce) == nonceSize && gcmFrom <= length && length <= gcmLimit && len(additional) == 0
}

func (g *gcm) Seal(dst, nonce, plaintext, additional []byte) []byte {
	n := len(plaintext)
	if !takes(nonce, n, additional) {
		return g.AEAD.Seal(dst, nonce, plaintext, additional)
	}
	all := slices.Grow(dst, n+tagSize)[:len(dst)+n+tagSize]
	out := all[len(dst):]
	s := startAt(nonce, 2)
	group := g.group()
	whole := n / group * group
	// The hash is of the ciphertext, so it runs one group behind.
	g.crypt(&g.key, &s, out, plaintext[:group])
	g.cryptAndHash(&g.key, &s, out[group:], plaintext[group:whole], out)
	g.hash(&g.key, &s, out[whole-group:whole])
	g.cryptShort(&s, out[whole:], plaintext[whole:])
	g.hashShort(&s, out[whole:n])
	*(*block)(out[n:]) = g.tag(&s, nonce, n)
	return all
}

func (g *gcm) Open(dst, nonce, ciphertext, additional []byte) ([]byte, error) {
	n := len(ciphertext) - tagSize
	if !takes(nonce, n, additional) {
		return g.AEAD.Open(dst, nonce, ciphertext, additional)
	}
	all := slices.Grow(dst, n)[:len(dst)+n]
	out := all[len(dst):]
	s := startAt(nonce, 2)
	whole := n / g.group() * g.group()
	g.cryptAndHash(&g.key, &s, out, ciphertext[:whole], ciphertext)
	g.hashShort(&s, ciphertext[whole:n])
	g.cryptShort(&s, out[whole:], ciphertext[whole:n])
	if tag := g.tag(&s, nonce, n); subtle.ConstantTimeCompare(tag[:], ciphertext[n:]) != 1 {
		clear(out)
		return nil, errOpen
	}
	return all, nil
}

func startAt(nonce []byte, count uint32) gcmState {
	var counter block
	copy(counter[:], nonce)
	binary.BigEndian.PutUint32(counter[nonceSize:], count)
	return gcmState{counter: reversed(counter)}
}

// cryptShort takes less than a group.
func (g *gcm) cryptShort(s *gcmState, dst, src []byte) {
	if len(src) > 0 {
		var room [maxGroup]byte
		copy(room[:], src)
		g.crypt(&g.key, s, room[:], room[:g.group()])
		copy(dst, room[:len(src)])
	}
}

// hashShort takes less than a group, and pads it to whole blocks. They go at the end
// of a group of zeros, where they meet the lowest powers.
func (g *gcm) hashShort(s *gcmState, data []byte) {
	if len(data) == 0 {
		return
	}
	var room [maxGroup]byte
	blocks := room[(g.group()-len(data))&^(blockSize-1):]
	copy(blocks, data)
	sofar := reversed(s.hash)
	subtle.XORBytes(blocks, blocks, sofar[:])
	s.hash = block{}
	g.hash(&g.key, s, room[:g.group()])
}

func (g *gcm) tag(s *gcmState, nonce []byte, length int) block {
	var lengths block
	binary.BigEndian.PutUint64(lengths[8:], 8*uint64(length))
	g.hashShort(s, lengths[:])
	tag, first := reversed(s.hash), startAt(nonce, 1)
	g.cryptShort(&first, tag[:], tag[:])
	return tag
}
