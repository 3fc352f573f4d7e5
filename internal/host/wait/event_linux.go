package wait

import (
	"os"

	"golang.org/x/sys/unix"
)

// Event is an eventfd: a descriptor that is readable from Signal until Clear.
type Event int

// NewEvent returns an Event that is clear.
func NewEvent() (Event, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return Event(fd), os.NewSyscallError("eventfd", err)
}

// Signal wakes whoever is parked on e.
func (e Event) Signal() {
	one := [8]byte{1}
	_, _ = unix.Write(int(e), one[:]) // fails only at a count of 2^64
}

// Clear undoes every Signal so far.
func (e Event) Clear() {
	var count [8]byte
	_, _ = unix.Read(int(e), count[:]) // fails if it was clear
}

// Close releases the descriptor.
func (e Event) Close() error { return unix.Close(int(e)) }
