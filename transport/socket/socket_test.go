package socket

import (
	"errors"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

// layouts are the ways that a connection can spread its bytes.
var layouts = map[string]Options{
	"plain":   {},
	"streams": {Streams: 3},
}

func TestConformance(t *testing.T) {
	for name, opts := range layouts {
		t.Run(name, func(t *testing.T) { transporttest.Run(t, New(opts), transporttest.Options{}) })
	}
}

func TestConformanceWithRecords(t *testing.T) {
	for name, tc := range map[string]struct {
		protection
		opts Options
	}{
		"checksummed":   {checksummed, Options{}},
		"checked first": {checksummed, Options{CheckFirst: true, Streams: 1}},
		"encrypted":     {encrypted, Options{Streams: 3}},
	} {
		t.Run(name, func(t *testing.T) {
			transporttest.Run(t, New(tc.opts), transporttest.Options{Env: envFor(t, tc.protection), Large: 4 << 20, Messages: 200})
		})
	}
}

func TestOneEndpointCanHoldBothEnds(t *testing.T) {
	e, err := New(Options{}).Open(t.Context(), transport.Env{Loopback: true})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	here, there := net.Pipe()
	links := [2]transport.Link{{Side: here, First: true}, {Side: there}}
	var ends [2]transport.Conn
	var errs [2]error
	testrank.Each(2, func(i int) { ends[i], errs[i] = e.Connect(t.Context(), links[i]) })
	if err := errors.Join(errs[:]...); err != nil {
		t.Fatal(err)
	}
	mustSend(t, ends[0], pattern(1, 10))
	mustRecv(t, ends[1], pattern(1, 10))
}

// pattern returns bytes that depend on the seed and on their position.
func pattern(seed uint64, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(b) // it never fails
	return b
}
