// Package shm is the transport between ranks of one host. Each connection is a
// small segment of shared memory, and a socket that wakes a sleeping peer and
// shows when it has died. Sharing is proved by trying it.
package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/transport"
)

const deviceName = "memfd"

// nominalGBs stands in for the speed of a copy between two cores.
const nominalGBs = 10

// New returns the transport named "shm". It needs Linux.
func New() transport.Transport { return shmTransport{} }

type shmTransport struct{}

func (shmTransport) Name() string { return shmem.Transport }

func (shmTransport) Open(context.Context, transport.Env) (transport.Endpoint, error) {
	probe, err := shmem.Create(segmentSize(minBufferShift))
	if err != nil {
		return nil, err
	}
	return &endpoint{}, probe.Close()
}

type endpoint struct {
	conns atomic.Int64
}

func (*endpoint) Devices() []transport.Device {
	return []transport.Device{{
		Name: deviceName, GBs: nominalGBs, Assumed: true, PathGBs: nominalGBs, Near: true,
		Used: true, Reason: "for ranks on this host",
	}}
}

func (*endpoint) Close() error { return nil }

// bufferShiftFor gives the nth connection of a rank smaller buffers as n grows, so
// that 256 connections come to about 30 MiB, shared with their peers.
func bufferShiftFor(n int64) byte {
	switch {
	case n <= 24:
		return maxBufferShift
	case n <= 64:
		return maxBufferShift - 2
	default:
		return minBufferShift
	}
}

// Connect has the second end say what buffer size it can afford, and the first end
// answer with the size of the segment that it then offers.
func (e *endpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	if !link.SameHost {
		return nil, fmt.Errorf("%w between hosts", transport.ErrNotApplicable)
	}
	connect := fetchSegment
	if link.First {
		connect = offerSegment
	}
	c, err := connect(ctx, link, bufferShiftFor(e.conns.Add(1)))
	if err != nil {
		e.conns.Add(-1)
		return nil, err
	}
	c.endpoint = e
	_ = c.segment.CloseFile() // The mapping is all that a connection needs.
	return c, nil
}

func offerSegment(ctx context.Context, link transport.Link, affordable byte) (*conn, error) {
	shift, err := readBufferShift(link.Side)
	if err != nil {
		return nil, err
	}
	shift = min(shift, affordable)
	segment, err := shmem.Create(segmentSize(shift))
	if err != nil {
		return nil, err
	}
	socket, err := shmem.OfferToPeer(ctx, link.Key, segment, func() error {
		_, err := link.Side.Write([]byte{shift})
		return err
	})
	if err != nil {
		return nil, errors.Join(err, segment.Close())
	}
	return newConn(segment, socket, shift, link), nil
}

func fetchSegment(ctx context.Context, link transport.Link, affordable byte) (*conn, error) {
	if _, err := link.Side.Write([]byte{affordable}); err != nil {
		return nil, err
	}
	shift, err := readBufferShift(link.Side)
	if err != nil {
		return nil, err
	}
	segment, socket, err := shmem.FetchFromPeer(ctx, link.Key, segmentSize(shift))
	if err != nil {
		return nil, err
	}
	return newConn(segment, socket, shift, link), nil
}

func readBufferShift(side io.Reader) (byte, error) {
	var b [1]byte
	if _, err := io.ReadFull(side, b[:]); err != nil {
		return 0, err
	}
	if b[0] < minBufferShift || b[0] > maxBufferShift {
		return 0, fmt.Errorf("the peer asks for buffers of 2^%d bytes", b[0])
	}
	return b[0], nil
}
