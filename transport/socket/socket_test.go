package socket

import (
	"testing"

	"github.com/weftccl/weft/transport/transporttest"
)

// layouts are the ways that a connection can spread its bytes.
var layouts = map[string]Options{
	"plain":   {},
	"streams": {Streams: 3},
	"workers": {Streams: 4, Workers: true},
}

func TestConformance(t *testing.T) {
	for name, opts := range layouts {
		t.Run(name, func(t *testing.T) { transporttest.Run(t, New(opts), transporttest.Options{}) })
	}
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
