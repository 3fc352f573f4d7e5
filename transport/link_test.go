package transport_test

import (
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
