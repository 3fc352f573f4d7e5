package socket

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/transport"
)

// nics reads "name address/bits ..." for each NIC. A name that ends in ? stands by.
func nics(specs ...string) []nic {
	var all []nic
	for i, spec := range specs {
		fields := strings.Fields(spec)
		name, far := strings.CutSuffix(fields[0], "?")
		n := nic{Name: name, GBs: 1, Near: !far, index: i + 1}
		for _, field := range fields[1:] {
			p := netip.MustParsePrefix(field)
			n.Addrs = append(n.Addrs, address{At: netip.AddrPortFrom(p.Addr(), 1), Bits: p.Bits()})
		}
		all = append(all, n)
	}
	return all
}

// defaultRoute sends everything out of the first NIC.
type defaultRoute []nic

func (d defaultRoute) isOwn(addr netip.Addr) bool {
	return slices.ContainsFunc(d, func(n nic) bool { return n.Addrs[0].At.Addr() == addr })
}

func (d defaultRoute) source(netip.Addr) netip.Addr { return d[0].Addrs[0].At.Addr() }

func (defaultRoute) egress(_, _ netip.Addr) (int, bool) { return 1, true }

func TestFindPaths(t *testing.T) {
	for _, tc := range []struct {
		name          string
		local, remote []nic
		want          string
	}{
		{"a subnet for each rail", nics("a 10.0.0.1/24", "b 10.1.0.1/24"), nics("y 10.1.0.2/24", "x 10.0.0.2/24"), "a-x/0 b-y/0"},
		{"one subnet", nics("a 10.0.0.1/24", "b 10.0.0.2/24"), nics("x 10.0.0.3/24", "y 10.0.0.4/24"), "a-x/0 b-y/0"},
		{"two NICs to one", nics("a 10.0.0.1/24", "b 10.0.0.2/24"), nics("x 10.0.0.3/24"), "a-x/0 b-x/0"},
		{"one NIC to two", nics("a 10.0.0.1/24"), nics("x 10.0.0.3/24", "y 10.0.0.4/24"), "a-x/0 a-y/0"},
		{"routed", nics("a 10.0.0.1/24", "b 10.1.0.1/24"), nics("x 10.2.0.1/24"), "a-x/0"},
		{"near NICs meet", nics("a 10.0.0.1/24", "b? 10.0.0.2/24"), nics("x? 10.0.0.3/24", "y 10.0.0.4/24"), "a-y/0 b-x/2"},
		{"like names stand by", nics("a 10.0.0.1/24", "b? 10.0.0.2/24"), nics("a? 10.0.0.3/24", "b 10.0.0.4/24"), "a-b/0 a-a/1 b-b/1 b-a/2"},
		{"near NICs cannot meet", nics("a 10.0.0.1/24", "b? 10.1.0.1/24"), nics("x? 10.0.0.2/24", "y 10.1.0.2/24"), "a-x/1 b-y/1"},
		{"one address on both hosts", nics("a 10.0.0.1/24", "br 172.18.0.1/16"), nics("x 10.0.0.2/24", "br 172.18.0.1/16"), "a-x/0"},
		{"one host", nics("a 10.0.0.1/24", "b 10.1.0.1/24"), nics("a 10.0.0.1/24", "b 10.1.0.1/24"), "a-a/0"},
		{"no family in common", nics("a 10.0.0.1/24"), nics("x fd00::2/64"), ""},
	} {
		var got []string
		for _, p := range findPaths(offer{NICs: tc.local}, offer{NICs: tc.remote}, defaultRoute(tc.local)) {
			got = append(got, fmt.Sprintf("%s-%s/%d", tc.local[p.local].Name, tc.remote[p.remote].Name, p.tier))
		}
		if strings.Join(got, " ") != tc.want {
			t.Errorf("%s: got %q, want %q", tc.name, got, tc.want)
		}
	}
}

func TestBalancerFindsTheRealSpeeds(t *testing.T) {
	b := newBalancer([]*rail{{gbs: 1.25, share: 0.5}, {gbs: 1.25, share: 0.5}})
	for _, phase := range []struct {
		gbs      [2]float64
		segments int
		want     float64
	}{
		{[2]float64{0.0375, 0.1125}, 12, 0.25},
		{[2]float64{0.1125, 0.0125}, 200, 0.9},
		{[2]float64{2, 4}, 2000, 0.5}, // both reach their nominal speeds
	} {
		for range phase.segments {
			for i := range b.rails {
				r := &b.rails[i]
				r.bytes = uint32(r.share * (1 << 20))
				r.took = time.Duration(float64(r.bytes) / phase.gbs[i])
			}
			b.adjust()
		}
		if got := b.rails[0].share; math.Abs(got-phase.want) > 0.02 {
			t.Errorf("at %v GB/s the first rail has %.3f, want %.2f", phase.gbs, got, phase.want)
		}
	}
}

func TestStripeCoversEachSegmentOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		s := &session{}
		for r := range 1 + random.IntN(20) {
			for range 1 + random.IntN(3) {
				s.addStream(0, route{r, r}, &conn{e: &endpoint{}, meters: make([]meter, maxNICs)})
			}
			s.rails[r].share = math.Pow(random.Float64(), 4) + 1e-6
		}
		g := &segment{data: bigBuffer[:1+random.IntN(1<<random.IntN(23))]}
		s.stripe(0, g)
		var pieces []piece
		for _, st := range s.streams {
			if st.out.queue.len > 1 {
				t.Fatalf("a stream has %d pieces of one segment", st.out.queue.len)
			} else if st.out.queue.len == 1 {
				pieces = append(pieces, *st.out.queue.at(0))
			}
		}
		slices.SortFunc(pieces, func(a, b piece) int { return a.offset - b.offset })
		end := 0
		for _, p := range pieces {
			if p.offset != end || p.offset%cutAlign != 0 || p.length == 0 {
				t.Fatalf("%d bytes were cut into %v", len(g.data), pieces)
			}
			end += p.length
		}
		if end != len(g.data) || g.unsent != len(pieces) {
			t.Fatalf("%d bytes were cut into %v", len(g.data), pieces)
		}
	}
}

var bigBuffer [1 << 22]byte

// The peer acknowledges only what asks for it. No reservation may be overwritten before
// then, and an eager message must find room afterwards.
func TestResendBufferKeepsCopiesAndRoom(t *testing.T) {
	for _, allowed := range []int{0, 100 << 10, memoryLimit} {
		random := rand.New(rand.NewPCG(5, uint64(allowed)))
		r := resendBuffer{budget: &budget{}}
		r.budget.add(allowed)
		var held []reservation
		mark := func(s reservation) []byte { return bytes.Repeat([]byte{byte(s.end / reserveAlign)}, len(s.buf)) }
		for range 5000 {
			size := random.IntN(1 + copyLimit>>random.IntN(12))
			s, ok := r.reserve(size)
			for !ok && slices.ContainsFunc(held, func(s reservation) bool { return s.ask }) {
				for asked := false; !asked; held = held[1:] {
					asked = held[0].ask
					if !bytes.Equal(held[0].buf, mark(held[0])) {
						t.Fatal("a reservation was overwritten")
					}
					r.release(held[0].end)
				}
				s, ok = r.reserve(size)
			}
			if ok {
				copy(s.buf, mark(s))
				held = append(held, s)
			} else if size <= transport.EagerLimit {
				t.Fatalf("no room for %d bytes in %d, and no acknowledgement is coming", size, len(r.buf))
			}
		}
		if len(r.buf) > freeResend+allowed {
			t.Errorf("it holds %d bytes on a budget of %d", len(r.buf), allowed)
		}
		r.free()
		if r.budget.left.Load() != int64(allowed) {
			t.Errorf("%d of %d bytes came back", r.budget.left.Load(), allowed)
		}
	}
}
