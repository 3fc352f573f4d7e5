package faultconn_test

import (
	"errors"
	"testing"

	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

func TestConformance(t *testing.T) {
	for name, seed := range map[string]uint64{"prompt": 0, "seeded": 7} {
		t.Run(name, func(t *testing.T) {
			transporttest.Run(t, faultconn.New(faultconn.Options{Seed: seed}), transporttest.Options{Large: 1 << 20})
		})
	}
}

func TestBreakFailsBothEnds(t *testing.T) {
	a, b := faultconn.SeededPipe(0)
	a.Send(&transport.Request{Buf: make([]byte, 10)})
	cause := errors.New("cable cut")
	a.Break(cause)
	for _, c := range []*faultconn.Conn{a, b} {
		if _, err := c.Poll(); !errors.Is(err, cause) {
			t.Errorf("Poll: %v, want %v", err, cause)
		}
	}
	if got, want := a.Counts(), (faultconn.Counts{MessagesSent: 1, BytesSent: 10}); got != want {
		t.Errorf("counts %+v, want %+v", got, want)
	}
}
