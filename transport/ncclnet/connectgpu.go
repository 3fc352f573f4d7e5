package ncclnet

import (
	"bytes"
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// addGPU cannot fail: without the GPU's rings the connection still carries host memory.
func (c *conn) addGPU(ctx context.Context, link transport.Link) {
	g := &c.gpu
	if g.err != nil {
		return
	}
	g.err = c.joinGPU(ctx, link)
	if g.err != nil {
		for _, ring := range g.all() {
			g.err = errors.Join(g.err, ring.close())
			ring.err = nil
		}
	} else {
		g.unregistered = c.endpoint.addCarrier(c)
	}
	if err := cmp.Or(g.err, g.unregistered); err != nil {
		c.endpoint.log.Warn("the plugin cannot carry GPU memory", "peer", link.Peer, "cause", err)
	}
}

// joinGPU connects the rings. Both ends succeed, or both fail.
func (c *conn) joinGPU(ctx context.Context, link transport.Link) (err error) {
	g, device := &c.gpu, c.devices[0]
	forPeer, handle, listenErr := c.plugin.listen(device)
	forSelf, own, selfErr := c.plugin.listen(device)
	defer func() {
		for _, listener := range []uintptr{forPeer, forSelf} {
			if listener != 0 {
				err = errors.Join(err, c.plugin.do(entryCloseListen, listener))
			}
		}
	}()
	var theirs [handleSize]byte
	if err := exchange(link, handle, &theirs); err != nil {
		return err
	}
	handles := c.spare[:2*handleSize]
	copy(handles, theirs[:])
	copy(handles[handleSize:], own[:])
	return withPeer(ctx, link, func(ctx context.Context) error {
		if theirs == [handleSize]byte{} || listenErr != nil || selfErr != nil {
			return cmp.Or(listenErr, selfErr, fmt.Errorf("%s could not listen", link.Peer))
		}
		err := wait.Until(ctx, func() (bool, error) {
			direct, err := c.connectPair(&g.out.rails[0], &g.in.rails[0], device, handles, forPeer)
			if err != nil {
				return false, err
			}
			loop, err := c.connectPair(&g.loopOut.rails[0], &g.loopIn.rails[0], device, handles[handleSize:], forSelf)
			return direct && loop, err
		})
		for _, ring := range g.all() {
			if err == nil {
				err = ring.register()
			}
		}
		if err != nil {
			return err
		}
		return c.proveGPU(ctx, link)
	})
}

// proveGPU does for the GPU's rings what prove does for the rails.
func (c *conn) proveGPU(ctx context.Context, link transport.Link) error {
	g := &c.gpu
	ours, theirs := proofs(link, maxRails)
	own := secure.NewKey()
	words := bytes.NewBuffer(c.spare[2*handleSize:])
	for i, ring := range g.all() {
		buf := words.Next(len(own))
		copy(buf, [][]byte{ours[:], nil, nil, own[:]}[i])
		*ring.slot(0) = slot{buf: buf, size: len(buf)}
	}
	err := wait.Until(ctx, func() (done bool, _ error) {
		done = true
		for _, ring := range g.all() {
			ring.post(1)
			ring.collect()
			done = done && ring.finished == 1
		}
		return done, g.failure()
	})
	if err != nil {
		return err
	}
	if subtle.ConstantTimeCompare(g.in.slot(0).buf, theirs[:])&subtle.ConstantTimeCompare(g.loopIn.slot(0).buf, own[:]) != 1 {
		return errors.New("the plugin accepted a connection from a stranger")
	}
	g.filled, g.copies = 1, 1
	g.awaited, g.emptied = 1, 1
	return nil
}
