package exec

import (
	"encoding/binary"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

// FuzzFrames gives an inbox a peer's frames, four bytes for each. Whatever it makes
// of them, it must hold no more than its bound.
func FuzzFrames(f *testing.F) {
	const whole, head, offer, resume, body = byte(frameWhole), byte(frameHead), byte(frameOffer), byte(frameResume), byte(frameBody)
	f.Add([]byte{whole, 1, 0, 3, offer, 1, 0, 12, resume, 0, 0, 0, body, 0, 0, 12}, uint8(3))
	f.Add([]byte{offer, 1, 0, 12, resume, 0, 0, 0, body, 0, 0, 11, resume, 0, 0, 0, body, 0, 0, 11}, uint8(1))
	f.Add([]byte{offer, 1, 0, 12, resume, 0, 0, 0, body, 0, 0, 11, resume, 0, 0, 0, body, 0, 0, 12}, uint8(1))
	f.Add([]byte{head, 1, 0, 20, body, 0, 0, 19, resume, 0, 0, 0}, uint8(1))
	f.Add([]byte{head, 1, 0, 20, body, 0, 0, 20}, uint8(9))
	f.Add([]byte{head, 1, 0, 62, resume, 99, 255, 0}, uint8(1))
	f.Fuzz(func(t *testing.T, script []byte, repeats uint8) {
		peer, own := faultconn.SeededPipe(1)
		in := &inbox{limit: window}
		in.Messages, in.link = NewMessages(&Env{Size: 2, Timeout: time.Hour}), &link.Link{Peer: 1}
		in.conn, in.wholeLimit = own, wholeLimit("")
		for range repeats % 16 {
			for rest := script[:min(len(script), 64)]; len(rest) >= 4; rest = rest[4:] {
				r := transport.Request{Tag: uint64(rest[0])<<40 | uint64(rest[1])<<32 | uint64(uint32(int8(rest[2])))}
				if rest[0] == head || rest[0] == offer {
					r.Buf = binary.LittleEndian.AppendUint64(nil, 1<<(rest[3]%64))
				} else {
					r.Buf = make([]byte, 1<<(rest[3]%22))
				}
				peer.Send(&r)
				for in.conn != nil && in.seen < peer.Counts().MessagesSent {
					in.advance()
				}
			}
		}
		var kept int
		for _, m := range in.unmatched.all() {
			if m.data != nil {
				kept += len(*m.data)
			}
		}
		if kept > 2*window || uint64(kept) > in.held {
			t.Errorf("it keeps %d bytes, and counts %d", kept, in.held)
		}
	})
}
