package unixsock

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

// A message is its tag, its length and its bytes.
const headerSize = 16

type direction struct {
	transport.Queue
	header [headerSize]byte
	offset int // into the header, and then the bytes, of the oldest request
}

type conn struct {
	file    *os.File
	fd      int
	peer    string
	out, in direction
	discard [4096]byte
	err     error
}

func (c *conn) Send(r *transport.Request) { c.out.Push(r) }

func (c *conn) Recv(r *transport.Request) { c.in.Push(r) }

func (c *conn) Poll() (moved bool, err error) {
	if c.err == nil && c.in.Front() != nil {
		moved = c.read(c.in.Front())
	}
	if c.err == nil && c.out.Front() != nil && !moved {
		moved = c.write(c.out.Front())
	}
	return moved, c.err
}

func (c *conn) write(r *transport.Request) bool {
	d := &c.out
	binary.BigEndian.PutUint64(d.header[:], r.Tag)
	binary.BigEndian.PutUint64(d.header[8:], uint64(len(r.Buf)))
	n, err := unix.Write(c.fd, d.rest(r.Buf))
	return c.advance(d, n, err, len(r.Buf))
}

func (c *conn) read(r *transport.Request) bool {
	d := &c.in
	var into []byte
	switch left := headerSize + r.N - d.offset; {
	case d.offset < headerSize:
		into = d.rest(nil)
	case r.N <= len(r.Buf):
		into = d.rest(r.Buf[:r.N])
	default: // It does not fit.
		into = c.discard[:min(left, len(c.discard))]
	}
	n, err := unix.Read(c.fd, into)
	if n == 0 && err == nil {
		err = io.EOF
	}
	r.Tag = binary.BigEndian.Uint64(d.header[:])
	r.N = int(min(binary.BigEndian.Uint64(d.header[8:]), math.MaxInt/2))
	return c.advance(d, n, err, r.N)
}

func (d *direction) rest(body []byte) []byte {
	if d.offset < headerSize {
		return d.header[d.offset:]
	}
	return body[d.offset-headerSize:]
}

func (c *conn) advance(d *direction, n int, err error, length int) (moved bool) {
	if err != nil {
		if err != unix.EAGAIN && err != unix.EINTR {
			c.err = fmt.Errorf("unixsock: %s: %w", c.peer, err)
		}
		return false
	}
	d.offset += n
	if d.offset == headerSize+length {
		d.offset = 0
		d.Pop().Done = true
	}
	return true
}

// Arm asks for naps while only a send waits: a Watch always wakes on unread
// bytes, and those stay in the socket until a receive is posted.
func (c *conn) Arm(watch []transport.Watch) ([]transport.Watch, bool) {
	return append(watch, transport.Watch{FD: c.fd, Write: c.out.Front() != nil}), c.in.Front() != nil
}

func (c *conn) Close(context.Context) error {
	if c.err == net.ErrClosed {
		return nil
	}
	c.err = net.ErrClosed
	return c.file.Close()
}
