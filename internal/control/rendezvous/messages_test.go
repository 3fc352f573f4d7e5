package rendezvous

import (
	"bytes"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

var samplePeer = mesh.Peer{Host: "node7", Info: []byte{1}, Addrs: []netip.AddrPort{netip.MustParseAddrPort("[fd00::1]:9")}}

func TestAnotherVersionIsNamed(t *testing.T) {
	future := wire.Message{}.Int(version + 1).Int(2).Int(1).Text("node7").Text("nonce")
	h, err := parseHello(append(future, 0xff, 0xff, 0xff))
	if err != nil {
		t.Fatal(err)
	}
	if f := h.conflict(&hello{version: version, size: 2}); f == nil || !strings.Contains(f.text, "protocol version") || !strings.Contains(f.text, "rank 1 on node7") {
		t.Errorf("got %v", f)
	}
}

func TestOnlyALoopbackAddressAsWrittenKeepsTheJobOnLoopback(t *testing.T) {
	for addr, want := range map[string]bool{
		"127.0.0.1:1": true, "127.0.1.1:1": true, "[::1]:1": true, "LocalHost:1": true, "0.0.0.0:1": true,
		"[::ffff:127.0.0.1]:1": true, "192.0.2.1:1": false, "[2001:db8::1]:1": false,
		"": false, "::1": true, "localhost": true, "node0": false, // hints beside a store
	} {
		if got := (Config{Size: 2, Addr: addr}).OnLoopback(); got != want || !(Config{Size: 1, Addr: addr}).OnLoopback() {
			t.Errorf("%q: loopback is %v, or one rank leaves it", addr, got)
		}
	}
}

// FuzzParsers checks that whatever parses means the same when written again.
func FuzzParsers(f *testing.F) {
	f.Add((&hello{version: version, size: 2, Peer: samplePeer, settings: map[string]string{"a": "b"}}).encode())
	f.Add(welcome{salt: []byte("salt"), addrs: samplePeer.Addrs}.encode())
	f.Add(notice{failure: failuref("no"), tableBytes: mesh.EncodeTable([]mesh.Peer{samplePeer, {}}), end: 2}.appendTo(nil))
	f.Add(ticket{addrs: samplePeer.Addrs}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		same := func(a, b any, err error) {
			if err != nil || !reflect.DeepEqual(a, b) {
				t.Errorf("%+v became %+v: %v", a, b, err)
			}
		}
		if h, err := parseHello(b); err == nil && len(h.localErr) < maxHello/4 {
			again, err := parseHello(h.encode())
			same(h, again, err)
		}
		if w, err := parseWelcome(b); err == nil {
			again, err := parseWelcome(w.encode())
			same(w, again, err)
		}
		if n, err := parseNotice(b, 2); err == nil {
			again, err := parseNotice(n.appendTo(nil), 2)
			same(n, again, err)
		}
		if k, err := parseTicket(b); err == nil {
			again, err := parseTicket(bytes.ToUpper(k.encode()))
			same(k, again, err)
		}
	})
}
