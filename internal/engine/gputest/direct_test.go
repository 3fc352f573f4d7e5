//go:build linux

package gputest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/transport"
)

// adapter is a transport that reaches the stand-in's device memory, which the processor cannot.
type adapter struct {
	transport.Transport
	driver *fakecuda.Driver

	loses      bool // what it writes to a GPU goes elsewhere
	registered atomic.Int32
}

type adapterEndpoint struct {
	transport.Endpoint
	*adapter
	memory atomic.Pointer[[]byte]
}

type adapterConn struct {
	transport.Conn
	endpoint *adapterEndpoint
}

func (a *adapter) Open(ctx context.Context, env transport.Env) (transport.Endpoint, error) {
	endpoint, err := a.Transport.Open(ctx, env)
	return &adapterEndpoint{Endpoint: endpoint, adapter: a}, err
}

func (e *adapterEndpoint) Devices() []transport.Device {
	devices := e.Endpoint.Devices()
	devices[0].Port, devices[0].GPU = 1, transport.PeerMemory
	return devices
}

type closer func() error

func (c closer) Close() error { return c() }

func (e *adapterEndpoint) RegisterGPU(m transport.GPUMemory) (io.Closer, error) {
	e.memory.Store(&m.Buf)
	e.registered.Add(1)
	return closer(func() error {
		e.memory.Store(nil)
		e.registered.Add(-1)
		return nil
	}), nil
}

func (e *adapterEndpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	conn, err := e.Endpoint.Connect(ctx, link)
	return &adapterConn{conn, e}, err
}

func (*adapterConn) CarriesGPU() bool { return true }

func (c *adapterConn) Send(r *transport.Request) { c.Conn.Send(c.reach(r)) }

func (c *adapterConn) Recv(r *transport.Request) {
	if r.GPU && c.endpoint.loses {
		r.Buf, r.GPU = make([]byte, len(r.Buf)), false
	}
	c.Conn.Recv(c.reach(r))
}

func (c *adapterConn) reach(r *transport.Request) *transport.Request {
	if !r.GPU {
		return r
	}
	at := func(buf []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buf))) }
	registered := *c.endpoint.memory.Load()
	memory, err := c.endpoint.driver.Memory(at(r.Buf), len(r.Buf))
	if err != nil || at(r.Buf)-at(registered) > uintptr(len(registered)-len(r.Buf)) {
		panic(fmt.Sprintf("a request is outside the registered memory: %v", err))
	}
	r.Buf, r.GPU = memory, false
	return r
}

// withAdapter gives every rank a host of its own, and checks at the end that nothing is left registered.
func withAdapter(t *testing.T, level string, loses bool) testjob.Option {
	a := &adapter{Transport: faultconn.New(faultconn.Options{Name: "adapter"}), driver: standIn(t, fakecuda.Options{GPUDirect: true, DMABuf: !loses}), loses: loses}
	t.Cleanup(func() {
		if left := a.registered.Load(); left != 0 {
			t.Errorf("%d registrations are left", left)
		}
	})
	return func(c *weft.Config) {
		c.HostID, c.NetGDRLevel = fmt.Sprint("host", c.Rank), level
		c.Plugins, c.Transports = []transport.Transport{a}, []string{"adapter"}
	}
}

func inTwoHosts(c *weft.Config) {
	twoHosts(c)
	c.Transports = append(c.Transports, "shm")
}

func TestGPUDirect(t *testing.T) {
	// The host's run of each call has made its connections.
	t.Run("every collective", func(t *testing.T) {
		job(t, 3, all(collectives(long), took("staged", "gpudirect")), withAdapter(t, "SYS", false))
	})
	for _, name := range []string{"ring", "tree", "halving"} {
		t.Run(name, func(t *testing.T) {
			skipIfShort(t, true)
			job(t, 3, all(algorithm(name), took("gpudirect")), withAdapter(t, "SYS", false), algo(name))
		})
	}
	t.Run("scales, messages and host buffers", func(t *testing.T) {
		skipIfShort(t, true)
		job(t, 3, all(mixed(2), scaled(long), exchange(1, 2*long), took("staged", "gpudirect")), withAdapter(t, "SYS", false), reproducible)
	})
	t.Run("graphs", func(t *testing.T) {
		skipIfShort(t, true)
		graphJob(t, 2, all(warm, replays, took("staged", "gpudirect")), withAdapter(t, "SYS", false))
	})
	for _, name := range []string{"host-ring", "host-halving", "host-tree"} {
		t.Run("peers on each host, by "+name, func(t *testing.T) {
			skipIfShort(t, name != "host-tree")
			calls := all(algorithm(name), took("gpudirect"))
			if name == "host-ring" {
				calls = all(collectives(long), took("staged", "gpudirect"))
			}
			job(t, 4, calls, withAdapter(t, "SYS", false), inTwoHosts, algo(name))
		})
	}
	t.Run("peers on each host, and host buffers", func(t *testing.T) {
		skipIfShort(t, true)
		job(t, 4, all(one(sum(long)), mixed(1), scaled(long), func(r *rank) error {
			if r.Rank() == 0 {
				return r.took("staged", "gpudirect", "pinned")
			}
			return r.took("staged", "gpudirect")
		}), withAdapter(t, "SYS", false), inTwoHosts, reproducible)
	})
	t.Run("too far", func(t *testing.T) { job(t, 2, all(one(sum(long)), took("staged")), withAdapter(t, "LOC", false)) })
	t.Run("not proved", func(t *testing.T) { job(t, 2, all(one(sum(long)), took("staged")), withAdapter(t, "SYS", true)) })

	for _, s := range []shape{sum(long), message(weft.KindRecv, 1, 0, long)} {
		t.Run("a fault in "+s.Kind.String(), func(t *testing.T) {
			skipIfShort(t, s.Kind != weft.KindRecv)
			enqueued := make(chan struct{})
			job(t, 2, all(one(sum(long)), exchange(1), func(r *rank) error {
				if r.Rank() == 1 {
					<-enqueued
					r.Abort(errors.New("out of data"))
					return nil
				}
				trial := r.trial(r.layout(s))
				err := trial.enqueue()
				close(enqueued)
				_, wrong := trial.spoiled()
				return errors.Join(err, wrong)
			}), withAdapter(t, "SYS", false))
		})
	}
}
