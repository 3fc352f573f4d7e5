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

// maxDrain bounds Drain, so that a stranger who keeps sending cannot hold it.
const maxDrain = 1024

// Waker lets the ranks of a host wake each other with one descriptor each.
// Wake and Drain never block, allocate nothing and are safe for concurrent use.
type Waker struct {
	fd   int
	seed [32]byte
}

// NewWaker makes the waker that the holders of key address by id.
func NewWaker(key [32]byte, id int) (*Waker, error) {
	fd, err := datagramSocket()
	if err != nil {
		return nil, fmt.Errorf("make a wake-up socket: %w", withRemedy(err))
	}
	w := &Waker{fd: fd, seed: secure.Derive(key, "shmem waker")}
	name := w.name(id)
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: "@" + string(name[1:])}); err != nil {
		return nil, errors.Join(fmt.Errorf("name wake-up socket %d: %w", id, err), w.Close())
	}
	return w, nil
}

func datagramSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// name is an abstract address. Seeing one tells nobody the next.
func (w *Waker) name(id int) (name [38]byte) {
	var input [40]byte
	binary.LittleEndian.PutUint64(input[copy(input[:], w.seed[:]):], uint64(id))
	digest := sha256.Sum256(input[:])
	hex.Encode(name[copy(name[:], "\x00weft-"):], digest[:16])
	return name
}

// FD returns the descriptor that is readable from a Wake until the next Drain.
func (w *Waker) FD() int { return w.fd }

// Drain consumes the wake-ups so far.
func (w *Waker) Drain() {
	for range maxDrain {
		if got, _ := receive(w.fd); !got {
			return
		}
	}
}

// Wake makes another waker's descriptor readable, if that waker exists.
func (w *Waker) Wake(otherID int) {
	name := w.name(otherID)
	to := unix.RawSockaddrUnix{Family: unix.AF_UNIX}
	*(*[len(name)]byte)(unsafe.Pointer(&to.Path)) = name
	length := unsafe.Offsetof(to.Path) + uintptr(len(name))
	if sendByte(w.fd, &to, length) != unix.EAGAIN {
		return
	}
	// Either the other waker is full, which is as good as woken, or wake-ups that
	// others have not drained have used up this socket's buffer.
	if spare, err := datagramSocket(); err == nil {
		_ = sendByte(spare, &to, length)
		_ = unix.Close(spare)
	}
}

// Close frees the waker and its name.
func (w *Waker) Close() error { return closeOnce(&w.fd) }
