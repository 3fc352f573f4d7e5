package place

import (
	"context"
	"testing"

	"github.com/weftccl/weft/transport"
)

// onePort is a transport that opens whether or not its port is up.
type onePort struct {
	transport.Endpoint
	name string
	up   bool
}

func (o onePort) Name() string { return o.name }

func (o onePort) Open(context.Context, transport.Env) (transport.Endpoint, error) { return o, nil }

func (o onePort) Devices() []transport.Device {
	return []transport.Device{{Name: o.name + "0", GBs: 1, Used: o.up}}
}

func TestPlanIsForTheBestTransportWithAPortUp(t *testing.T) {
	p, err := find(Options{}, twoSockets(), nil)
	if err != nil {
		t.Fatal(err)
	}
	for want, up := range map[string]bool{"ib": true, "socket": false} {
		registry, err := transport.Open(t.Context(), transport.Env{}, []transport.Transport{onePort{name: "ib", up: up}, onePort{name: "socket", up: true}}, nil)
		if err != nil {
			t.Fatal(err)
		}
		if h := p.Describe("", registry).Hardware; h.Transport != want || len(h.Ports) != 1 {
			t.Errorf("got %s with the ports %v, want %s with one", h.Transport, h.Ports, want)
		}
	}
}
