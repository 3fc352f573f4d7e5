package transporttest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/transport"
)

func checkDescription(f *fixture) {
	if name := f.transport.Name(); !regexp.MustCompile(`^[a-z][a-z0-9_-]*$`).MatchString(name) {
		f.Errorf("the name %q is not a lower-case word", name)
	}
	devices := f.endpoint(0).Devices()
	if !slices.ContainsFunc(devices, func(d transport.Device) bool { return d.Used }) {
		f.Error("the transport opened, but uses no device")
	}
	for _, d := range devices {
		if d.Name == "" || d.Reason == "" || d.Used && d.GBs <= 0 {
			f.Errorf("a device needs a name, a reason and, if used, a speed: %+v", d)
		}
	}
	same := func(x, y transport.Device) bool { return x.Name == y.Name && x.Port == y.Port }
	if !slices.EqualFunc(devices, f.endpoint(0).Devices(), same) {
		f.Error("the order of the devices changes from call to call")
	}
}

func checkManyConnections(f *fixture) {
	links := make([][2]transport.Link, 4)
	for i := range links {
		links[i] = f.links()
		if i%2 == 1 {
			links[i][0].First, links[i][1].First = false, true
		}
	}
	pairs, err := f.connect(f.Timeout, links...)
	f.must("several Connects at once", err)
	lengths := f.mixedLengths(max(f.Messages/10, 4))
	var drivers []func() error
	for p, pair := range pairs {
		for side, e := range pair {
			drivers = append(drivers, func() error {
				for i, length := range lengths {
					number := (i*len(pairs) + p) * 2
					r := e.recv(length)
					e.send(number+side, length)
					if err := errors.Join(e.sleepUntilDone(), r.verify(number+1-side, length)); err != nil {
						return err
					}
				}
				return nil
			})
		}
	}
	f.concurrently("several connections at once", drivers...)
}

// silentSide is the side stream of a peer that never arrives.
type silentSide struct{ gone <-chan struct{} }

func (s silentSide) Write(p []byte) (int, error) { return len(p), nil }

func (s silentSide) Read([]byte) (int, error) {
	<-s.gone
	return 0, io.ErrUnexpectedEOF
}

func checkConnectCancelled(f *fixture) {
	for i, link := range f.links() {
		ctx, cancel := context.WithTimeout(context.Background(), f.Settle)
		link.Side = silentSide{ctx.Done()}
		var err error
		f.within(f.Timeout, "Connect, whose context has ended,", func() { _, err = f.endpoint(i).Connect(ctx, link) })
		cancel()
		if err == nil {
			f.Fatal("Connect succeeded with no peer, so it does not prove the path")
		}
	}
	a, b := f.pair()
	f.transfer(a, b, 0, 8, 8)
}

// intercepted is a transport whose endpoints connect by way of a function.
type intercepted struct {
	transport.Transport
	transport.Endpoint
	connect func(context.Context, transport.Endpoint, transport.Link) (transport.Conn, error)
}

func (i intercepted) Open(ctx context.Context, env transport.Env) (_ transport.Endpoint, err error) {
	i.Endpoint, err = i.Transport.Open(ctx, env)
	return i, err
}

func (i intercepted) Confidential() bool {
	c, ok := i.Transport.(transport.Confidential)
	return ok && c.Confidential()
}

func (i intercepted) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	return i.connect(ctx, i.Endpoint, link)
}

// watchedSide notices a link's key on its side stream.
type watchedSide struct {
	io.ReadWriteCloser
	key    [32]byte
	leaked *atomic.Bool
}

func (s watchedSide) Write(p []byte) (int, error) {
	if bytes.Contains(p, s.key[:]) {
		s.leaked.Store(true)
	}
	return s.ReadWriteCloser.Write(p)
}

func checkKey(f *fixture) {
	links := f.links()
	links[1].Key[31] ^= 1
	if pairs, _ := f.connect(10*f.Settle, links); pairs[0][0] != nil && pairs[0][1] != nil {
		f.Error("two ends with different keys connected")
	}

	var leaked atomic.Bool
	watch := func(ctx context.Context, e transport.Endpoint, link transport.Link) (transport.Conn, error) {
		link.Side = watchedSide{link.Side.(io.ReadWriteCloser), link.Key, &leaked}
		return e.Connect(ctx, link)
	}
	opts := f.Options
	opts.Peer = intercepted{Transport: f.Peer, connect: watch}
	newFixture(f.TB, intercepted{Transport: f.transport, connect: watch}, opts).pair()
	if leaked.Load() {
		f.Error("the key was sent over the side stream")
	}
}

func checkRegistrar(f *fixture) {
	a, b := f.pair()
	for i, length := range f.classes()[1:] {
		send, recv := newRequest(length), newRequest(length)
		var pins []io.Closer
		for side, r := range []*request{send, recv} {
			registrar, ok := f.endpoint(side).(transport.Registrar)
			if !ok {
				f.Skip("the endpoint is not a Registrar")
			}
			pin, err := registrar.Register(r.padded)
			f.must("Register", err)
			pins = append(pins, pin)
		}
		// Registered at both ends, then only at the receiver, then at neither.
		for round := range 3 {
			number := 3*i + round
			copy(send.Buf, payload(number, length))
			send.Tag = tagOf(number)
			send.Done, recv.Done = false, false
			b.postRecv(recv)
			a.postSend(send)
			f.finish("registered memory", a, b)
			f.must("registered memory", recv.verify(number, length))
			if round < len(pins) {
				f.must("closing a registration", pins[round].Close())
			}
		}
	}
}

func checkMeter(f *fixture) {
	a, b := f.pair()
	sender, ok := a.Conn.(transport.Meter)
	receiver, peerOK := b.Conn.(transport.Meter)
	if !ok || !peerOK {
		f.Skip("the connection is not a Meter")
	}
	var wg sync.WaitGroup
	wg.Go(func() { sender.Traffic() })
	wg.Go(func() { receiver.Traffic() })
	f.transfer(a, b, 0, f.Large, f.Large)
	wg.Wait()
	f.close()
	var sent, received uint64
	for _, t := range sender.Traffic() {
		sent += t.Sent
	}
	for _, t := range receiver.Traffic() {
		received += t.Received
	}
	// Headers may count too.
	if n := uint64(f.Large); min(sent, received) < n || max(sent, received) > 2*n {
		f.Errorf("after a message of %d bytes, Traffic says %d sent and %d received", n, sent, received)
	}
}
