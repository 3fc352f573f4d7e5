//go:build linux

package ncclexport

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

// pinCounter stands for verbs: a transport that registers memory.
type pinCounter struct {
	transport.Transport
	transport.Endpoint
	made, live int
	refusal    error // of GPU memory
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

func (k *pinCounter) Open(ctx context.Context, env transport.Env) (_ transport.Endpoint, err error) {
	k.Endpoint, err = k.Transport.Open(ctx, env)
	return k, err
}

func (k *pinCounter) Register([]byte) (io.Closer, error) {
	k.made++
	k.live++
	return closerFunc(func() error { k.live--; return nil }), nil
}

func (k *pinCounter) RegisterGPU(m transport.GPUMemory) (io.Closer, error) {
	if k.refusal != nil {
		return nil, k.refusal
	}
	return k.Register(m.Buf)
}

type gpuConn struct{ transport.Conn }

func (gpuConn) CarriesGPU() bool { return true }

func (k *pinCounter) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	conn, err := k.Endpoint.Connect(ctx, link)
	return gpuConn{conn}, err
}

func TestGPURegistrationIsSharedOrAnError(t *testing.T) {
	k := &pinCounter{Transport: faultconn.New(faultconn.Options{}), refusal: errors.New("no room in BAR1")}
	p := start(t, Options{Transports: []transport.Transport{k}})
	out, in := connect(t, p, p)
	pool, _ := fakecuda.AdapterMemory(t, 1<<20)
	if _, err := p.RegisterGPU(out, pool); !errors.Is(err, k.refusal) || !strings.Contains(err.Error(), "NCCL_NET_GDR_LEVEL") {
		t.Errorf("got %v, want the refusal and a remedy", err)
	}
	k.refusal = nil
	first, second := must(p.RegisterGPU(out, pool)), must(p.RegisterGPU(in, pool))
	host := must(p.Register(in, mapped(t, 8)))
	if k.made != 2 || first&second&GPURegion == 0 || host&GPURegion != 0 {
		t.Errorf("%d registrations, with the ids %d, %d and %d", k.made, first, second, host)
	}
	if err := errors.Join(p.Deregister(out, first), p.Deregister(in, second)); err != nil || k.live != 1 {
		t.Errorf("%v, with %d registrations live", err, k.live)
	}
}

func TestConnectionsShareARegistration(t *testing.T) {
	k := &pinCounter{Transport: faultconn.New(faultconn.Options{})}
	p := start(t, Options{Transports: []transport.Transport{k}})
	want := func(when string, err error, made, live int) {
		t.Helper()
		if err != nil || k.made != made || k.live != live {
			t.Fatalf("%s: %v, with %d registrations made and %d live; want %d and %d", when, err, k.made, k.live, made, live)
		}
	}
	pool := mapped(t, 1<<20)
	out, in := connect(t, p, p)
	other, _ := connect(t, p, p)
	ids := map[*Queue]uintptr{}
	for _, q := range []*Queue{out, in, other} {
		ids[q] = must(p.Register(q, pool))
	}
	want("three connections register the pool", nil, 1, 1)
	want("one deregisters it", p.Deregister(other, ids[other]), 1, 1)
	if p.Deregister(other, ids[other]) == nil {
		t.Error("a registration was let go twice")
	}
	transfer(t, out, in, pool[:1<<19], pool[1<<19:])

	must(p.Register(other, pool[:4096]))
	want("a part is registered", nil, 2, 2)
	want("a second deregisters the pool", p.Deregister(out, ids[out]), 2, 2)
	want("the last closes without deregistering", p.Close(in), 2, 1)

	// By now the address may stand for other pages.
	must(p.Register(other, pool))
	want("the pool is registered again", nil, 3, 2)
	want("its connection closes", p.Close(other), 3, 0)
}
