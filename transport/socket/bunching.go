package socket

import (
	"time"

	"golang.org/x/sys/unix"
)

// A packet costs the kernel microseconds, whatever it carries. So the short
// messages of a one-way burst share packets, by Nagle's rule: the sender's kernel
// keeps them until its last packet is acknowledged. Left alone, the receiver's
// kernel may take 40 ms over that, so the receiver is warned, and prompts it.
const (
	// bunchLimit is the longest message that gains by it.
	bunchLimit = 16 << 10

	// So many sends with no wait between them start a burst, and so many with a
	// wait before each end it.
	burstStart, burstEnd = 8, 4

	// burstReplay is what the sender keeps for replay in a burst, so that it seldom
	// asks for an acknowledgement.
	burstReplay = 256 << 10

	// burstRest is the least time between two reads that empty the stream.
	burstRest = 10 * time.Microsecond
)

// buncher is the sender's side, on the first lane.
type buncher struct {
	fd      int
	allowed bool   // both ends' systems can do their part
	streak  int    // sends that argue for a change
	waits   uint64 // the endpoint's count, at the last send
	warning bool   // headers carry flagBunched
	on      bool
}

// sending is called for each message, with the count of the receives that this
// rank has had to wait for.
func (b *buncher) sending(length int, waits uint64) {
	waited := waits != b.waits
	b.waits = waits
	if b.streak++; waited != b.warning {
		b.streak = 0
	}
	switch {
	case length > bunchLimit, b.warning && b.streak == burstEnd:
		b.stop()
	case !b.warning && b.streak == burstStart && b.allowed:
		b.warning, b.streak = true, 0
	}
}

// warned is called when the kernel has taken a piece with flagBunched. Nothing
// may be kept back until such a piece has left.
func (b *buncher) warned() {
	if b.warning && !b.on && !unsent(b.fd) {
		b.on = true
		setOption(b.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 0)
	}
}

// stop sends what the kernel has kept.
func (b *buncher) stop() {
	if b.on {
		setOption(b.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	}
	b.streak, b.warning, b.on = 0, false, false
}

// burstReader is the receiver's side.
type burstReader struct {
	active  bool      // the last header had flagBunched
	owesAck bool      // for bytes read since the kernel was last prompted
	emptied time.Time // when a read last took all that there was
}

// resting reports whether to let the next packet fill for a little longer. A
// reader that kept up with the sender would get a packet for each message.
func (b *burstReader) resting() bool { return b.active && time.Since(b.emptied) < burstRest }

func (b *burstReader) read(fd int, buf []byte) (int, error) {
	n, err := recv(fd, buf)
	switch {
	case n > 0:
		b.owesAck = true
		if b.active && n < len(buf) {
			b.emptied = time.Now()
		}
	case b.active && b.owesAck:
		b.owesAck = false
		acknowledgeNow(fd)
	}
	return n, err
}
