package exec

import (
	"encoding/binary"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

// FuzzAccepts answers an outbox's offer of 200 bytes with a peer's accepts, three bytes for
// each. It must send what they allow and no more, in pieces that end where they ask.
func FuzzAccepts(f *testing.F) {
	f.Add([]byte{0, 200, 0})
	f.Add([]byte{0, 64, 32, 0, 128, 32, 0, 200, 32})
	f.Add([]byte{0, 64, 0, 0, 32, 0})
	f.Add([]byte{0, 0, 255, 0, 255, 0})
	f.Add([]byte{1, 200, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		peer, own := faultconn.SeededPipe(1)
		o := new(outbox) // it has no credit, so it offers
		o.Messages, o.link = NewMessages(&Env{Size: 2, Timeout: time.Hour}), &link.Link{Peer: 1}
		o.conn, o.mailbox.advance = own, o.advance
		send := &Transfer{buf: make([]byte, 200)}
		o.queued.push(send)
		incoming := transport.Request{Buf: make([]byte, 200)}
		peer.Recv(&incoming)
		var got, allowed, cut int
		for rest := script[:min(len(script), 48)]; len(rest) >= 3 && o.conn != nil && !send.finished(); rest = rest[3:] {
			accept := transport.Request{Tag: uint64(seal(frameAccept, 0, int32(rest[0])))}
			for _, word := range [...]byte{0, rest[1], rest[2]} {
				accept.Buf = binary.LittleEndian.AppendUint64(accept.Buf, uint64(word))
			}
			peer.Send(&accept)
			if rest[0] == 0 && rest[1] <= 200 {
				allowed, cut = max(allowed, int(rest[1])), int(rest[2])
			}
			for range 10_000 {
				o.step()
				_, _ = peer.Poll() // the counts below show an error
				if !incoming.Done {
					continue
				}
				if envelope(incoming.Tag).frame() == frameBody {
					if cut > 0 && got/cut != (got+incoming.N-1)/cut {
						t.Fatalf("%d bytes from %d cross a multiple of %d", incoming.N, got, cut)
					}
					got += incoming.N
				}
				incoming.Done = false
				peer.Recv(&incoming)
			}
			if got > allowed || got < allowed && o.conn != nil {
				t.Fatalf("it sent %d bytes of the %d allowed", got, allowed)
			}
		}
	})
}
