package socket

import (
	"errors"
	"net"
	"testing"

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

func TestOneEndpointCanHoldBothEnds(t *testing.T) {
	e, err := New(Options{}).Open(t.Context(), transport.Env{Loopback: true})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	here, there := net.Pipe()
	var b transport.Conn
	result := make(chan error)
	go func() {
		var err error
		b, err = e.Connect(t.Context(), transport.Link{Side: there})
		result <- err
	}()
	a, err := e.Connect(t.Context(), transport.Link{Side: here, First: true})
	if err := errors.Join(err, <-result); err != nil {
		t.Fatal(err)
	}
	mustSend(t, a, pattern(1, 10))
	mustRecv(t, b, pattern(1, 10))
}

// pattern returns bytes that depend on the seed and on their position.
func pattern(seed uint64, size int) []byte {
	b := make([]byte, size+8)
	for i, x := 0, seed; i < size; i += 8 {
		x = x*6364136223846793005 + 1442695040888963407
		order.PutUint64(b[i:], x^x>>32)
	}
	return b[:size]
}
