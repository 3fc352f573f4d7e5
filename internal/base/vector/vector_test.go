package vector

import (
	"bytes"
	"crypto/cipher"
	"crypto/fips140"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"
)

// widths leaves out the standard library, which the others are held to.
func widths(tb testing.TB) []width {
	if fips140.Enabled() {
		tb.Skip("the standard library encrypts in FIPS mode")
	}
	all := usable()
	if len(all) == 1 {
		tb.Skip("this processor lacks VAES or VPCLMULQDQ")
	}
	return all[:len(all)-1]
}

func randomBytes(seed uint64, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b) // it never fails
	return b
}

func mustGCM(tb testing.TB, w width, key []byte) cipher.AEAD {
	aead, err := w.newGCM([16]byte(key))
	if _, own := aead.(*gcm); err != nil || own != (w != 0) {
		tb.Fatalf("width %d gave %T: %v", w, aead, err)
	}
	return aead
}

// compare holds one width to the standard library on one input. The seed gives the key, the
// nonce, the first CRC and a bit to damage.
func compare(t *testing.T, w width, seed uint64, data []byte) {
	t.Helper()
	if got, want := w.updateCRC(uint32(seed), data), crc32.Update(uint32(seed), castagnoli, data); got != want {
		t.Fatalf("width %d, %d bytes: CRC %#x, want %#x", w, len(data), got, want)
	}

	secrets := randomBytes(seed, 16+nonceSize)
	aead, nonce := mustGCM(t, w, secrets), secrets[16:]
	want := mustGCM(t, 0, secrets).Seal(nil, nonce, data, nil)
	const before, after = 3, 600
	room := make([]byte, before+len(want)+after)
	record := aead.Seal(room[:before], nonce, data, nil)[before:]
	if !bytes.Equal(room, slices.Concat(make([]byte, before), want, make([]byte, after))) {
		t.Fatalf("width %d, %d bytes: sealed wrongly", w, len(data))
	}
	opened := make([]byte, len(data)+after)
	if _, err := aead.Open(opened[:0], nonce, record, nil); err != nil || !bytes.Equal(opened, slices.Concat(data, make([]byte, after))) {
		t.Fatalf("width %d, %d bytes: opened wrongly: %v", w, len(data), err)
	}
	if plain, err := aead.Open(record[:0], nonce, record, nil); err != nil || !bytes.Equal(plain, data) {
		t.Fatalf("width %d, %d bytes: opened wrongly in place: %v", w, len(data), err)
	}
	if !bytes.Equal(aead.Seal(record[:0], nonce, record[:len(data)], nil), want) {
		t.Fatalf("width %d, %d bytes: sealed wrongly in place", w, len(data))
	}

	bit := seed * 0x9e3779b97f4a7c15 >> 8 % uint64(8*len(record))
	record[bit/8] ^= 1 << (bit % 8)
	if _, err := aead.Open(opened[:0], nonce, record, nil); err == nil || slices.Max(opened) != 0 {
		t.Fatalf("width %d, %d bytes: with bit %d flipped, it gave %v or left plaintext", w, len(data), bit, err)
	}
}

func TestEveryLengthMatchesTheStandardLibrary(t *testing.T) {
	data := randomBytes(0, 1<<20+64)
	for _, w := range widths(t) {
		for n := gcmFrom - 1; n <= gcmFrom+2*maxGroup; n++ {
			compare(t, w, uint64(n), data[n%64:][:n])
		}
		// The last is long enough to carry into the counter's third byte.
		for _, n := range []int{0, 1, 64 << 10, 256<<10 - 1, 256 << 10, 1<<20 + 33} {
			compare(t, w, uint64(n), data[:n])
		}
	}
}

func TestEveryByteIsAuthenticated(t *testing.T) {
	for _, w := range widths(t) {
		aead, nonce := mustGCM(t, w, randomBytes(1, 16)), randomBytes(2, nonceSize)
		record := aead.Seal(nil, nonce, randomBytes(3, gcmFrom+77), nil)
		for i := range record {
			record[i] ^= 1 << (i % 8)
			if _, err := aead.Open(nil, nonce, record, nil); err == nil {
				t.Fatalf("width %d: a change to byte %d passed", w, i)
			}
			record[i] ^= 1 << (i % 8)
		}
	}
}

func TestNothingIsAllocated(t *testing.T) {
	aead, nonce := mustGCM(t, best, make([]byte, 16)), make([]byte, nonceSize)
	record := make([]byte, 5000+tagSize)
	if n := testing.AllocsPerRun(10, func() {
		_, _ = aead.Open(record[:0], nonce, aead.Seal(record[:0], nonce, record[:5000], nil), nil)
		UpdateCRC32C(0, record)
	}); n > 0 {
		t.Errorf("%v allocations", n)
	}
}

func FuzzAgainstTheStandardLibrary(f *testing.F) {
	f.Add(uint64(1), []byte{0}, uint16(4000))
	f.Add(uint64(2), []byte{0xff}, uint16(9999))
	f.Fuzz(func(t *testing.T, seed uint64, pattern []byte, length uint16) {
		data := make([]byte, length)
		for i := 0; i < len(data) && len(pattern) > 0; {
			i += copy(data[i:], pattern)
		}
		for _, w := range widths(t) {
			compare(t, w, seed, data)
		}
	})
}

// Width 0 is the standard library.
func BenchmarkRecord(b *testing.B) {
	for _, n := range []int{gcmFrom, 256 << 10} {
		for _, w := range usable() {
			aead, nonce := mustGCM(b, w, make([]byte, 16)), make([]byte, nonceSize)
			data := make([]byte, n)
			record := aead.Seal(nil, nonce, data, nil)
			run := func(name string, step func()) {
				b.Run(fmt.Sprintf("%d/%s/%d", n, name, w), func(b *testing.B) {
					b.SetBytes(int64(n))
					for b.Loop() {
						step()
					}
				})
			}
			run("seal", func() { aead.Seal(record[:0], nonce, data, nil) })
			run("open", func() { _, _ = aead.Open(data[:0], nonce, record, nil) })
			run("crc", func() { w.updateCRC(0, data) })
		}
	}
}
