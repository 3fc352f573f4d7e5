package socket

import (
	"time"

	"golang.org/x/sys/unix"
)

// A packet costs the kernel microseconds, whatever it carries. So the short
// messages of a one-way burst share packets, by Nagle's rule: the sender's kernel
// keeps them until its last packet is acknowledged. Left alone, the receiver's
// kernel may take 40 ms over that, so the sender announces the burst, and the
// receiver has its kernel acknowledge at once (TCP_QUICKACK).
const (
	// coalesceLimit is the longest message that gains by it.
	coalesceLimit = 16 << 10

	// So many sends with no wait between them start a burst, and so many with a
	// wait before each end it.
	burstStart, burstEnd = 8, 4

	// burstResend is what the sender may keep for resending in a burst, so that it
	// seldom asks for an acknowledgement.
	burstResend = 256 << 10

	// burstPause is the least time between two reads that empty the stream.
	burstPause = 10 * time.Microsecond
)

// coalescer is the sender's side, on the first stream.
type coalescer struct {
	fd         int
	allowed    bool   // both ends' systems can do their part
	streak     int    // sends in a row that count towards burstStart or burstEnd
	waits      uint64 // the endpoint's count, at the last send
	announcing bool   // headers carry flagCoalesced
	on         bool   // Nagle's algorithm
}

// sending is called for each message, with the count of the receives that this
// rank has had to wait for.
func (c *coalescer) sending(length int, waits uint64) {
	waited := waits != c.waits
	c.waits = waits
	c.streak++
	if waited != c.announcing {
		c.streak = 0
	}
	switch {
	case length > coalesceLimit, c.announcing && c.streak == burstEnd:
		c.stop()
	case !c.announcing && c.streak == burstStart && c.allowed:
		c.announcing = true
		c.streak = 0
	}
}

// announced is called when the kernel has taken a piece with flagCoalesced. Nothing
// may be kept back until such a piece has left.
func (c *coalescer) announced() {
	if c.announcing && !c.on && !unsent(c.fd) {
		c.on = true
		setOption(c.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 0)
	}
}

// stop sends what the kernel has kept.
func (c *coalescer) stop() {
	if c.on {
		setOption(c.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	}
	c.streak = 0
	c.announcing, c.on = false, false
}

// burstReader is the receiver's side.
type burstReader struct {
	active  bool      // the last header had flagCoalesced
	owesAck bool      // for bytes read since the kernel was last told to acknowledge
	emptied time.Time // when a read last took all that there was
}

// pausing reports whether to let the next packet fill for a little longer. A
// reader that kept up with the sender would get a packet for each message.
func (b *burstReader) pausing() bool {
	return b.active && useDelayedReads && time.Since(b.emptied) < burstPause
}

func (b *burstReader) read(fd int, first, second []byte) (int, error) {
	n, err := recv(fd, first, second)
	switch {
	case n > 0:
		b.owesAck = true
		if b.active && n < len(first)+len(second) {
			b.emptied = time.Now()
		}
	case b.active && b.owesAck:
		b.owesAck = false
		acknowledgeNow(fd)
	}
	return n, err
}
