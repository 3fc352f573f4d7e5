package rendezvous

import (
	"context"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
)

// fanOut is how many copies of the table a rank sends.
const fanOut = 4

// answer serves the calls of other nodes.
func (m *Meeting) answer(request []byte) []byte {
	r := wire.Read(request)
	switch r.Uint() {
	case askNonce:
		return []byte(m.hello.nonce)
	case askStatus:
		if rank, nonce := r.Below(m.cfg.Size), r.Text(); r.Err() == nil && m.root != nil {
			return m.root.status(rank, nonce).appendTo(nil)
		}
	case askSpread:
		if n, err := parseNotice(r.Rest(), m.cfg.Size); err == nil && n.table != nil {
			m.spread(n)
			m.post(n)
		}
	}
	return nil
}

func (m *Meeting) post(n notice) {
	select {
	case m.notices <- n:
	default:
	}
}

// spread splits the notice's range of ranks, and hands each part to its first
// member that answers.
func (m *Meeting) spread(n notice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	part := (n.end - n.first + fanOut - 1) / fanOut
	for first := n.first; first < n.end && !m.finished; first += part {
		m.spreading.Go(func() { m.handOn(n, first, min(first+part, n.end)) })
	}
}

func (m *Meeting) handOn(n notice, first, end int) {
	for rank := first; rank < end && m.spreadCtx.Err() == nil; rank++ {
		addrs := n.table.Addrs(rank)
		if len(addrs) == 0 {
			continue
		}
		n.first, n.end = rank+1, end
		ctx, cancel := context.WithTimeout(m.spreadCtx, max(m.cfg.PeerTimeout, 10*time.Second))
		_, err := m.Node.Call(ctx, rank, addrs, n.appendTo(wire.Message{}.Int(askSpread)))
		cancel()
		if err == nil {
			return
		}
		m.cfg.Log.Debug("could not pass start-up news on", "peer", rank, "err", err)
	}
}
