package weft_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/weftccl/weft"
)

func TestOpenRegistryStaysOnLoopbackWithItsAddr(t *testing.T) {
	for _, addr := range []string{"127.0.0.1:29500", "LocalHost:1", "[::1]:1", "0.0.0.0:1"} {
		registry, err := weft.Config{Addr: addr, Transports: []string{"socket"}}.OpenRegistry(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		used := 0
		for _, d := range registry.Endpoint("socket").Devices() {
			if !d.Used {
				continue
			}
			used++
			if ip, _ := netip.ParseAddr(fmt.Sprint(d.Details["address"])); !ip.IsLoopback() {
				t.Errorf("a job at %s listens on %+v", addr, d)
			}
		}
		if used == 0 {
			t.Errorf("a job at %s listens nowhere", addr)
		}
		if err := registry.Close(); err != nil {
			t.Error(err)
		}
	}
}
