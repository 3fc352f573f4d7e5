//go:build linux

package ncclexport

import (
	"math"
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
	f.Add([]byte("weft\x02\xff"))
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

// Whatever notice is accepted, its pieces tile the message, each on a worker of its own.
func FuzzStripe(f *testing.F) {
	for _, s := range []stripe{{2 * minPiece, 2, 1, 2}, {math.MaxInt32, 16, 15, 16}, {4097*3 - 1, 3, 0, 5}, {5, 3, 0, 3}, {1, 0, 0, 0}} {
		f.Add(s.tag())
	}
	f.Fuzz(func(t *testing.T, tag uint64) {
		s, ok := parseStripe(tag)
		if !ok {
			return
		}
		var used [MaxStreams]bool
		end := 0
		for i := range s.pieces {
			worker := s.worker(i)
			from, to := s.bounds(i)
			if used[worker] || from != end || to < from || from%pieceAlign != 0 && from != s.size {
				t.Fatalf("piece %d of %+v is %d to %d on worker %d", i, s, from, to, worker)
			}
			used[worker] = true
			end = to
		}
		if end != s.size || s.tag() != tag {
			t.Errorf("%+v ends at %d, with the tag %#x", s, end, s.tag())
		}
	})
}
