//go:build linux

package ncclexport

import (
	"encoding/binary"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// A sleeper parks one goroutine until its bell rings or a descriptor is ready.
// The bell is an eventfd, so that C can ring it too.
type sleeper struct {
	asleep *atomic.Uint32 // lets those with work skip the bell
	bell   int
	parker *wait.Parker
}

func newSleeper(asleep *atomic.Uint32) (*sleeper, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	parker, err := wait.New()
	if err != nil {
		return nil, errors.Join(err, unix.Close(bell))
	}
	return &sleeper{asleep, bell, parker}, nil
}

// ring follows the handing over of work.
func (s *sleeper) ring() {
	if s.asleep.Swap(0) != 0 {
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		_, _ = unix.Write(s.bell, one[:]) // fails only at a count of 2^64
	}
}

// sleep needs the bell among the watches.
func (s *sleeper) sleep(watches []transport.Watch, limit time.Duration) {
	s.parker.Sleep(watches, limit)
	var count [8]byte
	_, _ = unix.Read(s.bell, count[:]) // fails if it has not rung
}

func (s *sleeper) close() {
	_ = s.parker.Close()
	_ = unix.Close(s.bell)
}
