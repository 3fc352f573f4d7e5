package device

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// Direct is device memory that a transport's adapters reach by themselves.
type Direct struct {
	// Staging starts the allocation, so that the host's other GPUs can import it.
	Staging Memory

	Collectives, Messages Ring
	Scratch               Memory

	// Registration must be closed before the device is retired.
	Registration io.Closer
}

const (
	directRing, directLane, directScratch = 32 << 20, 8 << 20, 8 << 20

	// MostStaging bounds the staging buffers of a host that is one of several.
	MostStaging = 20 << 20

	directBytes = MostStaging + 2*directRing + 2*directLane + directScratch

	proofBytes, proofTime = 64 << 10, 10 * time.Second
)

// OpenDirect registers device memory with an endpoint, and proves the path by sending
// through it in both directions, on some of its devices.
func (d *Device) OpenDirect(endpoint transport.Endpoint, devices []transport.Device) (_ *Direct, err error) {
	registrar, ok := endpoint.(transport.GPURegistrar)
	if !ok {
		return nil, errors.New("the transport takes no GPU memory")
	}
	address, err := d.Own(directBytes)
	if err != nil {
		return nil, err
	}
	all := onGPU(address, directBytes)
	exported := transport.GPUMemory{Buf: all.Host}
	if d.Info.DMABuf {
		fd, err := d.DMABuf(address, directBytes)
		if err == nil { // otherwise a peer-memory module may serve
			defer unix.Close(fd)
			exported.Exported, exported.FD = true, fd
		}
	}
	registration, err := registrar.RegisterGPU(exported)
	if err != nil {
		return nil, err
	}
	if err := d.proveDirect(endpoint, devices, all.Slice(0, proofBytes)); err != nil {
		return nil, errors.Join(err, registration.Close())
	}
	next := func(bytes int) (m Memory) {
		m, all = all.Slice(0, bytes), all.Slice(bytes, len(all.Host)-bytes)
		return m
	}
	return &Direct{
		Staging: next(MostStaging), Collectives: Ring{next(directRing), next(directRing)}, Messages: Ring{next(directLane), next(directLane)},
		Scratch: next(directScratch), Registration: registration,
	}, nil
}

// proveDirect has the adapter write one half of some memory, a kernel copy that to the other, and the adapter read it back.
func (d *Device) proveDirect(endpoint transport.Endpoint, devices []transport.Device, memory Memory) error {
	ctx, cancel := context.WithTimeout(context.Background(), proofTime)
	defer cancel()
	conns, hangUp, err := connectToSelf(ctx, endpoint, devices)
	defer hangUp()
	if err != nil {
		return fmt.Errorf("connecting the adapter to itself: %w", err)
	}
	if carrier, ok := conns[1].(transport.GPUCarrier); !ok || !carrier.CarriesGPU() {
		return errors.New("the adapter's connections take no GPU memory")
	}
	const half = proofBytes / 2
	written, read := memory.Slice(0, half), memory.Slice(half, half)
	sent, got := make([]byte, half), make([]byte, half)
	for i := range sent {
		sent[i] = byte(i%251 + 1)
	}
	err = pass(ctx, conns[0], &transport.Request{Buf: sent}, conns[1], &transport.Request{Buf: written.Host, GPU: true})
	if err == nil {
		err = d.copyNow(read.Address, written.Address, half)
	}
	if err == nil {
		err = pass(ctx, conns[1], &transport.Request{Buf: read.Host, GPU: true}, conns[0], &transport.Request{Buf: got})
	}
	if err == nil && !bytes.Equal(sent, got) {
		err = errors.New("what the adapter wrote is not what the GPU read; check the IOMMU and the PCIe switches' ACS")
	}
	return err
}

func connectToSelf(ctx context.Context, endpoint transport.Endpoint, devices []transport.Device) (conns [2]transport.Conn, hangUp func(), _ error) {
	var sides [2]net.Conn
	sides[0], sides[1] = net.Pipe()
	closeSides := func() { _ = errors.Join(sides[0].Close(), sides[1].Close()) } // a pipe's Close cannot fail
	defer context.AfterFunc(ctx, closeSides)()
	link := transport.Link{Peer: "this rank", SameHost: true, Devices: devices}
	_, _ = rand.Read(link.Key[:]) // it never fails
	var failures [2]error
	var both sync.WaitGroup
	for i := range conns {
		link := link
		link.Side, link.First = sides[i], i == 0
		both.Go(func() {
			conns[i], failures[i] = endpoint.Connect(ctx, link)
			if failures[i] != nil {
				conns[i] = nil
				closeSides()
			}
		})
	}
	both.Wait()
	return conns, func() {
		closeSides()
		for _, conn := range conns {
			if conn != nil {
				_ = conn.Close(wait.Ended) // nothing is left to deliver
			}
		}
	}, errors.Join(failures[:]...)
}

func pass(ctx context.Context, from transport.Conn, send *transport.Request, to transport.Conn, recv *transport.Request) error {
	to.Recv(recv)
	from.Send(send)
	return wait.Until(ctx, func() (bool, error) {
		_, sending := from.Poll()
		_, receiving := to.Poll()
		return send.Done && recv.Done, errors.Join(sending, receiving)
	})
}
