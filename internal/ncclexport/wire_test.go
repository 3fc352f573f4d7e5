//go:build linux

package ncclexport

import (
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/host/secure"
)

func TestFullHandleSurvivesTheTrip(t *testing.T) {
	want := handle{secure.NewKey(), slices.Repeat([]netip.AddrPort{netip.MustParseAddrPort("[fd00::1]:65535")}, maxAddresses)}
	want.addresses[0] = netip.MustParseAddrPort("10.0.0.1:1")
	if got, err := parseHandle(want.encode()); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func FuzzHandle(f *testing.F) {
	seed := handle{addresses: []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:9")}}.encode()
	f.Add(seed[:])
	f.Add([]byte("weft\x03\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var in [HandleSize]byte
		copy(in[:], data)
		if h, err := parseHandle(in); err == nil {
			used := handleHeader + len(h.addresses)*addressSize
			if out := h.encode(); !slices.Equal(out[:used], in[:used]) {
				t.Errorf("%x came back as %x", in, out)
			}
		}
	})
}
