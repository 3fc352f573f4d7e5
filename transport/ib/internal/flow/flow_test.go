package flow

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

func newSession() *Session {
	return NewSession(Small, make([]byte, Small.Size()), NewPool(nil), new(Regions))
}

// The wire is cut at random, and whatever was on it is lost.
func TestResumesFromAnyPoint(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		ends := [2]*Session{newSession(), newSession()}
		var sends, recvs [80]transport.Request
		for i := range sends {
			data := bytes.Repeat([]byte{byte(i), byte(seed), 1}, random.IntN(1<<random.IntN(14)))
			sends[i], recvs[i] = transport.Request{Buf: data, Tag: uint64(i)}, transport.Request{Buf: make([]byte, len(data))}
			ends[i%2].Send(&sends[i])
			ends[1-i%2].Recv(&recvs[i])
		}
		done := func() bool {
			last := len(sends) - 2
			return sends[last].Done && sends[last+1].Done && recvs[last].Done && recvs[last+1].Done
		}
		for wires := 0; !done(); wires++ {
			if wires == 5000 {
				t.Fatalf("seed %d: no end", seed)
			}
			a, b := faultconn.SeededPipe(seed + uint64(wires))
			err := errors.Join(
				ends[0].Attach(NewStream(a, Small), ends[1].Position()),
				ends[1].Attach(NewStream(b, Small), ends[0].Position()))
			for steps := random.IntN(60); err == nil && steps > 0; steps-- {
				end := ends[random.IntN(2)]
				_, err = end.Advance(true)
				end.Reap()
			}
			if err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
			ends[0].Detach()
			ends[1].Detach()
		}
		for i, got := range recvs {
			if got.Tag != uint64(i) || got.N != len(got.Buf) || !bytes.Equal(got.Buf, sends[i].Buf) {
				t.Fatalf("seed %d: message %d is wrong", seed, i)
			}
		}
	}
}

// FuzzPeer feeds a session with writes, each an immediate's kind, its value, a length
// and that many bytes. None may crash it or reach outside a buffer.
func FuzzPeer(f *testing.F) {
	frame, g := make([]byte, headerSize), make([]byte, grantSize)
	order.PutUint64(frame[8:], 5000|byGrant)
	(&grant{size: 5000}).put(g)
	f.Add(append(append([]byte{immFrame, 0, headerSize}, frame...), immPiece, 0, 0, immCount, 1, 0))
	f.Add(append([]byte{immGrant, 0, grantSize}, g...))
	f.Fuzz(func(t *testing.T, input []byte) {
		s, padded := newSession(), make([]byte, 6000)
		near, far := faultconn.Pipe()
		if err := s.Attach(NewStream(near, Small), Position{}); err != nil {
			t.Fatal(err)
		}
		s.Send(&transport.Request{Buf: make([]byte, 5000)})
		s.Recv(&transport.Request{Buf: padded[:5000]})
		_, err := s.Advance(true)
		for err == nil && len(input) >= 3 {
			data := input[3:][:min(int(input[2]), len(input)-3)]
			far.Send(&transport.Request{Tag: uint64(makeImm(uint32(input[0]%4), uint64(input[1]))), Buf: data})
			input = input[3+len(data):]
			_, err = s.Advance(true)
		}
		s.Detach()
		if err != nil && !errors.Is(err, ErrProtocol) || !bytes.Equal(padded[5000:], make([]byte, 1000)) {
			t.Errorf("error %v, or bytes past the buffer changed", err)
		}
	})
}
