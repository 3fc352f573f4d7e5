package shmem

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/secure"
)

// maxDrain bounds Drain, so that a stranger who keeps ringing cannot hold it.
const maxDrain = 1024

// Bell lets the ranks of a host wake each other with one descriptor each.
// Ring and Drain never block, allocate nothing and are safe for concurrent use.
type Bell struct {
	fd   int
	seed [32]byte
}

// NewBell makes the bell that the holders of key ring by id.
func NewBell(key [32]byte, id int) (*Bell, error) {
	fd, err := datagramSocket()
	if err != nil {
		return nil, fmt.Errorf("make a doorbell: %w", withRemedy(err))
	}
	b := &Bell{fd: fd, seed: secure.Derive(key, "shmem bell")}
	name := b.name(id)
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: "@" + string(name[1:])}); err != nil {
		return nil, errors.Join(fmt.Errorf("name doorbell %d: %w", id, err), b.Close())
	}
	return b, nil
}

func datagramSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// name is an abstract address. Seeing one tells nobody the next.
func (b *Bell) name(id int) (name [38]byte) {
	var input [40]byte
	binary.LittleEndian.PutUint64(input[copy(input[:], b.seed[:]):], uint64(id))
	digest := sha256.Sum256(input[:])
	hex.Encode(name[copy(name[:], "\x00weft-"):], digest[:16])
	return name
}

// FD returns the descriptor that is readable from a Ring until the next Drain.
func (b *Bell) FD() int { return b.fd }

// Drain takes back the rings so far.
func (b *Bell) Drain() {
	for range maxDrain {
		if got, _ := receive(b.fd); !got {
			return
		}
	}
}

// Ring wakes another bell, if it exists.
func (b *Bell) Ring(otherID int) {
	name := b.name(otherID)
	to := unix.RawSockaddrUnix{Family: unix.AF_UNIX}
	*(*[len(name)]byte)(unsafe.Pointer(&to.Path)) = name
	length := unsafe.Offsetof(to.Path) + uintptr(len(name))
	if sendByte(b.fd, &to, length) != unix.EAGAIN {
		return
	}
	// Either the other bell is full, which is as good as rung, or rings that
	// others have not drained have used up this socket's buffer.
	if spare, err := datagramSocket(); err == nil {
		_ = sendByte(spare, &to, length)
		_ = unix.Close(spare)
	}
}

// Close frees the bell and its name.
func (b *Bell) Close() error { return closeOnce(&b.fd) }
