package socket

import (
	"crypto/cipher"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"

	"github.com/weftccl/weft/internal/base/vector"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

// A stream is a series of records, each some bytes and then a tag that checks them.
// No record carries its own length: a header and a control frame have fixed ones,
// and a checked header gives its body's. So no damage can leave a reader waiting.
const (
	// recordSize is the most that a record carries. It stays in the core's cache
	// between the cipher or checksum and the kernel's copy.
	recordSize = 256 << 10

	sumSize = crc32.Size
	maxTag  = 16

	// keyLifetime is how many bytes one key protects, tags included. TLS 1.3 allows
	// AES-GCM about 2^38 (RFC 8446, section 5.5).
	keyLifetime = 1 << 36
)

var errDamaged = errors.New("a record failed its check")

// protection is what a session does to its records.
type protection uint8

const (
	unprotected protection = iota // no tag
	checksummed                   // CRC32C
	encrypted                     // AES-128-GCM
)

func protectionFor(setting transport.Encryption, withinHost bool) protection {
	switch {
	case withinHost && usePlainInHost && setting != transport.EncryptAlways:
		return unprotected
	case setting == transport.EncryptOff:
		return checksummed
	default:
		return encrypted
	}
}

func (p protection) String() string { return [...]string{"none", "CRC32C", "AES-GCM"}[p] }

func (p protection) tagSize() int { return [...]int{0, sumSize, maxTag}[p] }

// codec seals or opens the records of one direction of one TCP stream. Its key is
// exported from that stream's handshake and its nonce counts the records, so what
// is sent again goes under a new key, and a record out of place fails its check.
type codec struct {
	protection
	key   secure.Key
	aead  cipher.AEAD
	count uint64 // records
	used  uint64 // bytes under this key
	nonce [12]byte
}

func (c *codec) init(p protection, key secure.Key) error {
	*c = codec{protection: p, key: key}
	if p != encrypted {
		return nil
	}
	var err error
	if c.aead, err = vector.NewGCM([16]byte(key[:])); err != nil {
		return fmt.Errorf("cannot encrypt: %w", err)
	}
	return nil
}

func (c *codec) nextNonce(length int) []byte {
	if c.used >= keyLifetime {
		_ = c.init(encrypted, secure.Derive(c.key, "next record key")) // it took the first key
	}
	c.used += uint64(length) + maxTag
	c.count++
	order.PutUint64(c.nonce[:], c.count)
	return c.nonce[:]
}

func (c *codec) nextSum(data []byte) uint32 {
	c.count++
	return vector.UpdateCRC32C(order.Uint32(c.key[:])+uint32(c.count), data)
}

// seal appends a record to dst. data may be just where that goes.
func (c *codec) seal(dst, data []byte) []byte {
	if c.protection == encrypted {
		nonce := c.nextNonce(len(data))
		return c.aead.Seal(dst, nonce, data, nil)
	}
	return c.appendTag(append(dst, data...), data)
}

// open checks a record and puts its bytes in dst, which may be the record itself.
// After an error dst holds anything, and the stream is of no more use.
func (c *codec) open(dst, record []byte) error {
	n := len(record) - c.tagSize()
	if c.protection == encrypted {
		nonce := c.nextNonce(n)
		if _, err := c.aead.Open(dst[:0], nonce, record, nil); err != nil {
			return errDamaged
		}
		return nil
	}
	copy(dst, record[:n])
	return c.checkTag(record[:n], record[n:])
}

// appendTag is seal for bytes that are not encrypted, and stay where they are.
func (c *codec) appendTag(dst, data []byte) []byte {
	if c.protection == checksummed {
		return order.AppendUint32(dst, c.nextSum(data))
	}
	return dst
}

func (c *codec) checkTag(data, tag []byte) error {
	if c.protection == checksummed && order.Uint32(tag) != c.nextSum(data) {
		return errDamaged
	}
	return nil
}

// recordBuffer has room for a header's record and a body's.
type recordBuffer [headerSize + maxTag + recordSize + maxTag]byte

// recordPool lends a buffer to each stream that is in the middle of a long piece.
// The last one returned is the first to go out again, since it is in cache.
type recordPool struct {
	mu   sync.Mutex
	idle []*recordBuffer
}

func (p *recordPool) get() *recordBuffer {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.idle) - 1
	if last < 0 {
		return new(recordBuffer)
	}
	b := p.idle[last]
	p.idle = p.idle[:last]
	return b
}

// loan is a stream's use of the pool.
type loan struct {
	pool   *recordPool
	buffer *recordBuffer
}

func (l *loan) take() []byte {
	if l.buffer == nil {
		l.buffer = l.pool.get()
	}
	return l.buffer[:]
}

func (l *loan) giveBack() {
	if l.buffer != nil {
		l.pool.mu.Lock()
		defer l.pool.mu.Unlock()
		l.pool.idle = append(l.pool.idle, l.buffer)
		l.buffer = nil
	}
}
