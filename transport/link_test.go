package transport_test

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/weftccl/weft/transport"
)

func TestLinkChoosesDevices(t *testing.T) {
	own := []transport.Device{
		{Name: "a", Port: 1, PCIPath: "/pci/0", Used: true},
		{Name: "a", Port: 2, PCIPath: "/pci/1", Used: true},
		{Name: "b", Near: true, Used: true},
		{Name: "unused"},
	}
	for name, c := range map[string]struct {
		named []transport.Device
		want  []bool
	}{
		"by name and port": {[]transport.Device{{Name: "a", Port: 2, PCIPath: "/pci/0"}}, []bool{false, true, false, false}},
		"by PCI function":  {[]transport.Device{{Name: "other", PCIPath: "/pci/0"}}, []bool{true, false, false, false}},
		"none that works":  {[]transport.Device{{Name: "unused"}}, []bool{false, false, true, false}},
		"none named":       {nil, []bool{false, false, true, false}},
	} {
		if got := (transport.Link{Devices: c.named}).Chosen(own); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
	if got := (transport.Link{}).Chosen(own[:2]); !slices.Equal(got, []bool{true, true}) {
		t.Errorf("with none near: got %v, want both", got)
	}
}

func TestLinkProvesItsKey(t *testing.T) {
	first := transport.Link{First: true, Key: [32]byte{1}}
	for name, c := range map[string]struct {
		other func(net.Conn) error
		want  error
	}{
		"the peer":    {func(conn net.Conn) error { return (&transport.Link{Key: first.Key}).Prove(t.Context(), conn) }, nil},
		"another key": {func(conn net.Conn) error { return (&transport.Link{}).Prove(t.Context(), conn) }, transport.ErrWrongKey},
		"an echo":     {func(conn net.Conn) error { _, err := io.Copy(conn, conn); return err }, transport.ErrWrongKey},
	} {
		here, there := net.Pipe()
		other := make(chan error)
		go func() { other <- c.other(there) }()
		err := first.Prove(t.Context(), here)
		here.Close()
		if otherErr := <-other; !errors.Is(err, c.want) || c.want == nil && otherErr != nil {
			t.Errorf("%s: got %v and %v, want %v", name, err, otherErr, c.want)
		}
	}

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	silent, _ := net.Pipe()
	if err := first.Prove(ctx, silent); !errors.Is(err, context.Canceled) {
		t.Errorf("with a silent end and a cancelled context, got %v", err)
	}
}
