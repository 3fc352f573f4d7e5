package ncclnet

import (
	"cmp"
	"context"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

const (
	maxLanes = 4

	// setupLimit ends the wait for a plugin that says "not yet" for ever.
	setupLimit = 30 * time.Second

	// nap is the pause between calls while connecting or closing.
	nap = 100 * time.Microsecond
)

// An offer is what each end says first.
type offer struct {
	Plugin  [64]byte
	Devices uint32
	MaxSlot uint32
}

func (e *endpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	c, err := e.negotiate(link)
	if err == nil {
		if err = e.join(ctx, link, c); err == nil {
			e.adopt(c)
			return c, nil
		}
		err = errors.Join(err, c.release())
	}
	if ctx.Err() != nil {
		return nil, err // not this end's plugin at fault
	}
	return nil, e.options.blame(err)
}

// negotiate returns a connection of a shape that suits both ends.
func (e *endpoint) negotiate(link transport.Link) (*conn, error) {
	ours, theirs := offer{Devices: uint32(len(e.near)), MaxSlot: e.maxSlot}, offer{}
	copy(ours.Plugin[:], e.plugin.name)
	if err := swap(link, &ours, &theirs); err != nil {
		return nil, err
	}
	if ours.Plugin != theirs.Plugin {
		return nil, fmt.Errorf("this rank has the plugin %q and %s has %q", e.plugin.name, link.Peer, unix.ByteSliceToString(theirs.Plugin[:]))
	}
	if theirs.Devices == 0 || theirs.MaxSlot < minSlotSize {
		return nil, fmt.Errorf("%s offers %d devices and messages of %d bytes", link.Peer, theirs.Devices, theirs.MaxSlot)
	}
	lanes := min(ours.Devices, theirs.Devices, maxLanes)
	return newConn(e, link.Peer, e.near[:lanes], int(min(ours.MaxSlot, theirs.MaxSlot)))
}

// join makes the plugin's one-way connections, two for each lane.
func (e *endpoint) join(ctx context.Context, link transport.Link, c *conn) (err error) {
	var listeners []uintptr
	defer func() {
		for _, listener := range listeners {
			err = errors.Join(err, e.plugin.do(entryCloseListen, listener))
		}
	}()
	var handles []byte
	for _, device := range c.devices {
		listener, handle, err := e.plugin.listen(device)
		if err != nil {
			return err
		}
		listeners, handles = append(listeners, listener), append(handles, handle[:]...)
	}
	if err := swap(link, handles, c.peerHandles); err != nil {
		return err
	}
	return together(ctx, link, func(ctx context.Context) error {
		if err := retry(ctx, func() (bool, error) { return c.connectLanes(listeners) }); err != nil {
			return err
		}
		return c.prove(ctx, link)
	})
}

// connectLanes takes one turn at each connect and accept that is still open.
func (c *conn) connectLanes(listeners []uintptr) (done bool, err error) {
	done = true
	for i, device := range c.devices {
		if out := &c.out.lanes[i]; out.comm == 0 {
			if out.comm, err = c.plugin.connect(device, c.peerHandles[i*handleSize:]); err != nil {
				return false, err
			}
		}
		if in := &c.in.lanes[i]; in.comm == 0 {
			if in.comm, err = c.plugin.accept(listeners[i]); err != nil {
				return false, err
			}
		}
		done = done && c.out.lanes[i].comm != 0 && c.in.lanes[i].comm != 0
	}
	if !done {
		return false, nil
	}
	return true, errors.Join(c.out.register(), c.in.register())
}

// prove sends a message each way on every lane. Only the other end of this
// link can know it, which shows that the plugin accepted no stranger.
func (c *conn) prove(ctx context.Context, link transport.Link) error {
	for lane := range c.devices {
		ours, theirs := secure.Derive(link.Key, "ncclnet first", uint64(lane)), secure.Derive(link.Key, "ncclnet second", uint64(lane))
		if !link.First {
			ours, theirs = theirs, ours
		}
		send, recv := &transport.Request{Buf: ours[:]}, &transport.Request{Buf: make([]byte, len(theirs))}
		c.Recv(recv)
		c.Send(send)
		err := retry(ctx, func() (bool, error) {
			_, err := c.Poll()
			return send.Done && recv.Done, err
		})
		if err != nil {
			return err
		}
		if subtle.ConstantTimeCompare(recv.Buf, theirs[:]) != 1 {
			return fmt.Errorf("the first message through the plugin did not come from %s", link.Peer)
		}
	}
	return nil
}

// together runs step while the peer does the same, and stops it if the peer's
// step fails. Each end always sends its verdict, so no read is left behind.
func together(ctx context.Context, link transport.Link, step func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := time.AfterFunc(setupLimit, func() {
		cancel(fmt.Errorf("the plugin did not reach %s in %v", link.Peer, setupLimit))
	})
	defer limit.Stop()

	peer := make(chan error, 1)
	go func() {
		var ok bool
		err := binary.Read(link.Side, binary.LittleEndian, &ok)
		if err == nil && !ok {
			err = fmt.Errorf("%s could not connect through the plugin", link.Peer)
		}
		if err != nil {
			cancel(err)
		}
		peer <- err
	}()
	err := step(ctx)
	writeErr := binary.Write(link.Side, binary.LittleEndian, err == nil)
	return cmp.Or(err, writeErr, <-peer)
}

// swap trades two values of fixed size.
func swap(link transport.Link, ours, theirs any) error {
	steps := []func(io.ReadWriter) error{
		func(side io.ReadWriter) error { return binary.Write(side, binary.LittleEndian, ours) },
		func(side io.ReadWriter) error { return binary.Read(side, binary.LittleEndian, theirs) },
	}
	if !link.First {
		slices.Reverse(steps)
	}
	for _, step := range steps {
		if err := step(link.Side); err != nil {
			return fmt.Errorf("agreeing on the plugin with %s: %w", link.Peer, err)
		}
	}
	return nil
}

// retry calls try until it is done or fails, or ctx ends.
func retry(ctx context.Context, try func() (done bool, err error)) error {
	for {
		if done, err := try(); done || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		time.Sleep(nap)
	}
}
