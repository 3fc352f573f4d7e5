package ncclnet

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

const (
	maxRails = 4

	maxMessage = 4096 // on the side stream

	// setupLimit ends the wait for a plugin that says "not yet" for ever.
	setupLimit = 30 * time.Second
)

// An offer is what each end says first.
type offer struct {
	Plugin  string
	Devices uint32
	MaxSlot uint32
	GPU     bool // its first device takes GPU memory
}

func (e *endpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	c, err := e.negotiate(link)
	if err == nil {
		if err = e.join(ctx, link, c); err == nil {
			c.addGPU(ctx, link)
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
	ours := offer{Plugin: e.plugin.name, MaxSlot: slotSize}
	var devices []int
	for number, chosen := range link.Chosen(e.devices) {
		if chosen && e.devices[number].Used {
			devices = append(devices, number)
			ours.Devices++
			ours.MaxSlot = min(ours.MaxSlot, e.maxSlot[number])
		}
	}
	ours.GPU = len(devices) > 0 && e.devices[devices[0]].GPU != 0
	var theirs offer
	if err := exchange(link, ours, &theirs); err != nil {
		return nil, err
	}
	if ours.Plugin != theirs.Plugin {
		return nil, fmt.Errorf("this rank has the plugin %q and %s has %q", e.plugin.name, link.Peer, theirs.Plugin)
	}
	if theirs.Devices == 0 || theirs.MaxSlot < minSlotSize {
		return nil, fmt.Errorf("%s offers %d devices and messages of %d bytes", link.Peer, theirs.Devices, theirs.MaxSlot)
	}
	rails := min(ours.Devices, theirs.Devices, maxRails)
	return newConn(e, link.Peer, devices[:rails], int(min(ours.MaxSlot, theirs.MaxSlot)), ours.GPU && theirs.GPU)
}

// join makes the plugin's one-way connections, two for each rail.
func (e *endpoint) join(ctx context.Context, link transport.Link, c *conn) (err error) {
	var listeners []uintptr
	defer func() {
		for _, listener := range listeners {
			err = errors.Join(err, e.plugin.do(entryCloseListen, listener))
		}
	}()
	var handles, peerHandles []byte
	for _, device := range c.devices {
		listener, handle, err := e.plugin.listen(device)
		if err != nil {
			return err
		}
		listeners = append(listeners, listener)
		handles = append(handles, handle[:]...)
	}
	if err := exchange(link, handles, &peerHandles); err != nil {
		return err
	}
	if len(peerHandles) != len(handles) {
		return fmt.Errorf("%s sent %d bytes of handles, not %d", link.Peer, len(peerHandles), len(handles))
	}
	copy(c.peerHandles, peerHandles)
	return withPeer(ctx, link, func(ctx context.Context) error {
		if err := wait.Until(ctx, func() (bool, error) { return c.connectRails(listeners) }); err != nil {
			return err
		}
		return c.prove(ctx, link)
	})
}

// connectRails tries each unfinished connect and accept once more.
func (c *conn) connectRails(listeners []uintptr) (done bool, err error) {
	done = true
	for i, device := range c.devices {
		connected, err := c.connectPair(&c.out.rails[i], &c.in.rails[i], device, c.peerHandles[i*handleSize:], listeners[i])
		if err != nil {
			return false, err
		}
		done = done && connected
	}
	if !done {
		return false, nil
	}
	return true, errors.Join(c.out.register(), c.in.register())
}

func (c *conn) connectPair(out, in *pluginComm, device int, handle []byte, listener uintptr) (done bool, err error) {
	if out.comm == 0 {
		out.comm, err = c.plugin.connect(device, handle)
	}
	if in.comm == 0 && err == nil {
		in.comm, err = c.plugin.accept(listener)
	}
	return out.comm != 0 && in.comm != 0, err
}

func proofs(link transport.Link, rail int) (ours, theirs secure.Key) {
	first, second := secure.Derive(link.Key, "ncclnet first", uint64(rail)), secure.Derive(link.Key, "ncclnet second", uint64(rail))
	if link.First {
		return first, second
	}
	return second, first
}

// prove sends a message each way on every rail. Only the other end of this
// link can know it, which shows that the plugin accepted nobody else.
func (c *conn) prove(ctx context.Context, link transport.Link) error {
	for rail := range c.devices {
		ours, theirs := proofs(link, rail)
		send, recv := &transport.Request{Buf: ours[:]}, &transport.Request{Buf: make([]byte, len(theirs))}
		c.Recv(recv)
		c.Send(send)
		if err := cmp.Or(wait.Finish(ctx, c, recv), wait.Finish(ctx, c, send)); err != nil {
			return err
		}
		if subtle.ConstantTimeCompare(recv.Buf, theirs[:]) != 1 {
			return fmt.Errorf("the first message through the plugin did not come from %s", link.Peer)
		}
	}
	return nil
}

// withPeer runs step while the peer does the same, and stops it if the peer's
// step fails. Each end always sends its result, so no read is left behind.
func withPeer(ctx context.Context, link transport.Link, step func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := time.AfterFunc(setupLimit, func() {
		cancel(fmt.Errorf("the plugin did not reach %s in %v", link.Peer, setupLimit))
	})
	defer limit.Stop()

	peer := make(chan error, 1)
	go func() {
		var ok bool
		err := wire.ReadJSON(link.Side, maxMessage, &ok)
		if err == nil && !ok {
			err = fmt.Errorf("%s could not connect through the plugin", link.Peer)
		}
		if err != nil {
			cancel(err)
		}
		peer <- err
	}()
	err := step(ctx)
	writeErr := wire.WriteJSON(link.Side, err == nil)
	return cmp.Or(err, writeErr, <-peer)
}

// exchange trades two values. The ends take turns, since the stream may have no buffer.
func exchange(link transport.Link, ours, theirs any) (err error) {
	if link.First {
		err = wire.WriteJSON(link.Side, ours)
	}
	if err == nil {
		err = wire.ReadJSON(link.Side, maxMessage, theirs)
	}
	if err == nil && !link.First {
		err = wire.WriteJSON(link.Side, ours)
	}
	if err != nil {
		return fmt.Errorf("agreeing on the plugin with %s: %w", link.Peer, err)
	}
	return nil
}
