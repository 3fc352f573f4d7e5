package control

import (
	"context"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
)

// FuzzMessages gives a member two arbitrary messages from a neighbour. Whatever
// it makes of them, its calls must return, with a result that is in range.
func FuzzMessages(f *testing.F) {
	for kind := range byte(kinds) {
		f.Add(kind, []byte{}, kind, []byte{0, 1, 1, 1, 1, 1, 1, 1, 1})
		f.Add(kind, []byte(report{last: 1, calls: []string{"x"}}.appendTo(nil)), byte(kindAgree), []byte{2, 1, 0, 1})
	}
	f.Fuzz(func(t *testing.T, kindA byte, a []byte, kindB byte, b []byte) {
		simulate(t, 3, func(c *cluster) {
			c.join(nil)
			g := c.groups[1]
			c.engines[1].start("Barrier")
			g.job.Receive(0, append(wire.Message{0, kindA % kinds, 0}, a...))
			g.job.Receive(2, append(wire.Message{0, kindB % kinds, 2}, b...))
			ctx, cancel := context.WithTimeout(c.Context(), time.Second)
			defer cancel()
			payloads, _ := g.Exchange(ctx, nil)
			for rank := range payloads {
				if rank >= g.Size() {
					c.Errorf("a payload from rank %d", rank)
				}
			}
			if next, err := g.Shrink(ctx, nil); err == nil {
				defer next.Close()
				if next.Host(next.Rank()) != "host1" {
					c.Errorf("shrunk to rank %d of %d", next.Rank(), next.Size())
				}
			}
		})
	})
}
