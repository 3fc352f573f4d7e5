package secure

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
)

// A path may drop full-size packets in silence, as a switch with a smaller MTU than
// its hosts does. A handshake passes there, and the first long message never does.
// So a dialler ends the handshake with a probe that fills one TCP segment, and the
// listener answers in kind. If it is lost, the dialler connects again and announces
// a smaller segment size, which binds both ends.

const (
	// probeOverhead is the frame's header, and the TLS record's header, length, type and tag.
	probeOverhead = headerSize + 5 + 2 + 1 + 16

	// probeWait leaves time for TCP to send the probe three times.
	probeWait = time.Second

	// segmentMemory is how long a smaller size is kept for an address.
	segmentMemory = 10 * time.Minute
)

// smallerSegments fit Ethernet with a tunnel's headers, IPv6's least MTU and IPv4's.
var smallerSegments = []int{1360, 1180, 536}

// ErrLargePackets says that a path passes only the shortest packets.
var ErrLargePackets = errors.New("small packets reach it and large ones do not; " + mtuRemedy)

const mtuRemedy = "give the hosts and the switches between them the same MTU"

// probeLost is an ErrLargePackets for one segment size.
type probeLost struct{ segment int }

func (e probeLost) Error() string {
	return fmt.Sprintf("%v (a segment of %d bytes was lost)", ErrLargePackets, e.segment)
}
func (e probeLost) Unwrap() error { return ErrLargePackets }

// segmentLimits holds a segmentLimit for each address that has needed one.
var segmentLimits sync.Map

type segmentLimit struct {
	size  int
	until time.Time
}

// SegmentLimit returns the segment size that the path to addr has needed, or 0.
func SegmentLimit(addr netip.Addr) int {
	stored, _ := segmentLimits.Load(addr)
	if limit, ok := stored.(segmentLimit); ok && time.Now().Before(limit.until) {
		return limit.size
	}
	return 0
}

type segmentKey struct{}

// LimitSegments prepares a socket for the dial that ctx belongs to. A [Target.Connect]
// calls it before it connects.
func LimitSegments(ctx context.Context, fd uintptr) {
	if size, _ := ctx.Value(segmentKey{}).(int); size > 0 {
		_ = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, size)
	}
}

// tryFitting is try with the largest segments that pass. The first size is tried
// twice, since a busy peer can also be late.
func (r *race) tryFitting(ctx context.Context, index int) (net.Conn, bool, error) {
	addr := r.Addrs[index].Addr()
	known := SegmentLimit(addr)
	size, failed := known, 0
	for tries := 1; ; tries++ {
		conn, connected, err := r.try(context.WithValue(ctx, segmentKey{}, size), index)
		lost, ok := errors.AsType[probeLost](err)
		if err == nil && size != known {
			segmentLimits.Store(addr, segmentLimit{size, time.Now().Add(segmentMemory)})
			if r.Log != nil {
				r.Log.Warn("large packets are lost on the way to a peer, so smaller ones are used; "+mtuRemedy, "address", addr, "lost", failed, "using", size)
			}
		}
		if !ok {
			return conn, connected, err
		}
		if tries > 1 {
			failed = lost.segment
			size = smallerThan(min(lost.segment, cmp.Or(size, lost.segment)))
		}
		if size < 0 {
			return nil, true, err
		}
	}
}

// smallerThan returns -1 if there is no smaller size.
func smallerThan(segment int) int {
	for _, size := range smallerSegments {
		if size < segment {
			return size
		}
	}
	return -1
}

// segmentSize returns 0 for a connection that needs no probe.
func segmentSize(socket net.Conn) (size int) {
	tcp, ok := socket.(*net.TCPConn)
	if !ok {
		return 0
	}
	here, there := tcp.LocalAddr().(*net.TCPAddr).IP, tcp.RemoteAddr().(*net.TCPAddr).IP
	if raw, err := tcp.SyscallConn(); err == nil && !there.IsLoopback() && !there.Equal(here) {
		_ = raw.Control(func(fd uintptr) { size, _ = syscall.GetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG) })
	}
	return size
}

// probe waits for the listener's padding, unless there is none. It gives more time
// to a peer whose handshake took long.
func (c *Conn) probe(handshake time.Duration) error {
	segment := segmentSize(c.socket)
	padding := max(0, min(segment, maxRecord)-probeOverhead)
	if err := c.writePadding(padding); err != nil || padding == 0 {
		return err
	}
	late := time.AfterFunc(probeWait+2*handshake, func() { _ = c.SetReadDeadline(time.Unix(1, 0)) })
	_, err := c.readPadding()
	if !late.Stop() && (err == nil || errors.Is(err, os.ErrDeadlineExceeded)) {
		return probeLost{segment}
	}
	return err
}

func (c *Conn) answerProbe() error {
	padding, err := c.readPadding()
	if err != nil || padding == 0 {
		return err
	}
	return c.writePadding(padding)
}

// writePadding sends a length in TLS, and that many random bytes after the record.
// They are not checked: damage is for the connection's owner to count and report.
func (c *Conn) writePadding(size int) error {
	record, _ := c.seal(binary.BigEndian.AppendUint16(nil, uint16(size)))
	padding := make([]byte, size)
	_, _ = rand.Read(padding) // never fails
	c.send(append(record, padding...))
	return c.writeErr
}

func (c *Conn) readPadding() (int, error) {
	var size uint16
	if err := binary.Read(c, binary.BigEndian, &size); err != nil {
		return 0, err
	}
	return io.ReadFull(c.socket, make([]byte, size))
}
