//go:build linux

package ib

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"

	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

const (
	sendDepth   = 128
	signalEvery = 32
	// With receives reposted in batches, this many never run out.
	recvDepth = flow.MaxUnanswered + 2*verbs.PostBatch

	inlineSize = 188 // with its headers, a work request of four cache lines on mlx5

	adaptiveThreshold = 8192

	queueMemory = 64 << 10 // a guess at what the provider pins for each queue pair
)

// errUnresolved is the one failure of a connect that may clear by itself, as when ARP is slow.
var errUnresolved = errors.New("the address does not resolve")

// rail is the queue pairs between one port here and one port at the peer.
type rail struct {
	pair     pair
	name     string
	port     *port
	outage   *error // the port's, when the rail was made
	cq       *verbs.CQ
	queues   []*queue
	qp       flow.QP // what all of queues have in common
	adaptive bool
	psn      uint32
	ece      verbs.ECE // the options that it offers, and then those agreed
	err      error     // why it failed its probe
}

// queue is a queue pair and the count of what is on it.
type queue struct {
	*verbs.QP
	rail  *rail
	index uint64

	posted, signaled, completed uint32 // writes; a completion covers all before it
	consumed                    int    // receives not yet replaced
}

// A work request's id: the queue's index, then a token and the count posted.
const (
	idReceive    = 1 << 63
	idQueueShift = 48
	idTokenShift = 32
)

// railEnd is what the peer needs to connect to a rail.
type railEnd struct {
	Err        string    `json:",omitempty"`
	Unresolved bool      `json:",omitempty"` // Err is that the peer's address did not resolve
	ECE        verbs.ECE `json:",omitzero"`
	Queues     []uint32
	PSN        uint32
	Addr       uint64
	Key        uint32
}

// open makes the near end. After an error the rail must still be closed.
func (r *rail) open(c *conn, queues int) (_ railEnd, err error) {
	e, a := c.endpoint, r.port.adapter
	if r.pair.preferred {
		e.use(a, fully)
	}
	if r.qp.Pool, err = e.stagingKeys(a); err != nil {
		return railEnd{}, err
	}
	if r.qp.Session, err = c.keysFor(a); err != nil {
		return railEnd{}, err
	}
	if r.cq, err = a.device.NewCQ(queues * (sendDepth + recvDepth)); err != nil {
		return railEnd{}, e.explainLimit(err, queues*queueMemory)
	}
	cfg := verbs.QPConfig{CQ: r.cq, Port: r.port.number, PKeyIndex: e.opts.PKeyIndex, SendDepth: sendDepth, RecvDepth: recvDepth}
	if !e.opts.NoInline {
		cfg.Inline = inlineSize
	}
	// Packets of an earlier rail must not pass for this one's.
	r.psn = rand.Uint32()
	end := railEnd{PSN: r.psn, Addr: flow.Address(c.mem), Key: r.qp.Session.Remote}
	for i := range queues {
		qp, err := a.device.NewQP(cfg)
		if err != nil {
			return railEnd{}, e.explainLimit(err, (queues-i)*queueMemory)
		}
		q := &queue{QP: qp, rail: r, index: uint64(i), consumed: recvDepth}
		r.queues = append(r.queues, q)
		if err := q.replenish(); err != nil {
			return railEnd{}, err
		}
		end.Queues = append(end.Queues, qp.Num)
	}
	if !e.opts.NoECE {
		r.ece = r.queues[0].ECE()
	}
	return end, nil
}

// connect joins the queues to the peer's. It asks for the peer's options, of which
// the adapter accepts those that it has.
func (r *rail) connect(c *conn, far railEnd) error {
	if len(far.Queues) != len(r.queues) {
		return fmt.Errorf("the peer made %d queue pairs, not %d", len(far.Queues), len(r.queues))
	}
	r.qp.PeerAddr, r.qp.PeerKey = far.Addr, far.Key
	peer := r.pair.peer(c.end, r.port.number, &c.endpoint.opts)
	peer.SendPSN, peer.RecvPSN = r.psn, far.PSN
	for i, q := range r.queues {
		peer.QPNum = far.Queues[i]
		if far.ECE.Options != 0 {
			if err := q.SetECE(far.ECE); err != nil {
				return fmt.Errorf("%w: set WEFT_IB_ECE_ENABLE=0", err)
			}
		}
		err := q.Connect(peer)
		switch from := r.pair.gid[c.end]; {
		case errors.Is(err, syscall.EINVAL):
			return fmt.Errorf("%w: GID index %d may be wrong (WEFT_IB_GID_INDEX)", err, from.Index)
		case errors.Is(err, syscall.ETIMEDOUT):
			return fmt.Errorf("%w: %w from %s to %s", errUnresolved, err, from.Addr.Unmap(), r.pair.gid[1-c.end].Addr.Unmap())
		case err != nil:
			return fmt.Errorf("%w: from %s to %s", err, from.Addr.Unmap(), r.pair.gid[1-c.end].Addr.Unmap())
		}
	}
	if far.ECE.Options != 0 {
		r.ece = r.queues[0].ECE()
	}
	return nil
}

// probe sends a packet of the full MTU down each queue. A shorter one would pass
// a switch that drops the real traffic.
func (r *rail) probe(mem []byte) error {
	for _, q := range r.queues {
		w := verbs.Write{Src: mem[:flow.ScratchSize], LKey: r.qp.Session.Local, Addr: r.qp.PeerAddr, RKey: r.qp.PeerKey, Signaled: true}
		if err := errors.Join(q.post(&w, 0), q.Flush()); err != nil {
			return err
		}
	}
	return nil
}

// portFailure reports an outage since the rail was made.
func (r *rail) portFailure() error {
	if now := r.port.outage.Load(); now != r.outage {
		return *now
	}
	return nil
}

// idle says that the peer's adapter has acknowledged every write.
func (r *rail) idle() bool {
	for _, q := range r.queues {
		if q.completed != q.posted {
			return false
		}
	}
	return true
}

// post asks for a completion now and then even if w does not, since only a
// completion frees places in the send queue.
func (q *queue) post(w *verbs.Write, token uint32) error {
	q.posted++
	w.ID = q.index<<idQueueShift | uint64(token)<<idTokenShift | uint64(q.posted)
	if w.Signaled || token != 0 || q.posted-q.signaled >= signalEvery {
		w.Signaled = true
		q.signaled = q.posted
	}
	return q.Queue(w)
}

func (q *queue) replenish() error {
	for ; q.consumed >= verbs.PostBatch; q.consumed -= verbs.PostBatch {
		if err := q.PostReceives(idReceive | q.index<<idQueueShift); err != nil {
			return err
		}
	}
	return nil
}

// poll handles one batch of completions, all of it even if one has failed. The
// session is nil while the rail is probed.
func (r *rail) poll(s *flow.Session) (count int, err error) {
	completions, err := r.cq.Poll()
	for i := range completions {
		if failure := r.complete(&completions[i], s); err == nil {
			err = failure
		}
	}
	return len(completions), err
}

func (r *rail) complete(wc *verbs.Completion, s *flow.Session) error {
	if wc.Status != verbs.Success {
		return r.cq.Failure(wc)
	}
	q := r.queues[uint8(wc.WRID>>idQueueShift)]
	if wc.WRID&idReceive == 0 {
		q.completed = uint32(wc.WRID)
		if token := uint16(wc.WRID >> idTokenShift); token != 0 {
			s.Written(uint32(token))
		}
		return nil
	}
	if s == nil {
		return fmt.Errorf("%w: data before the path was agreed", flow.ErrProtocol)
	}
	if err := s.Arrived(binary.BigEndian.Uint32(wc.ImmData[:])); err != nil {
		return err
	}
	q.consumed++
	return q.replenish()
}

func (r *rail) close() (err error) {
	for _, q := range r.queues {
		err = errors.Join(err, q.Close())
	}
	if r.cq != nil {
		err = errors.Join(err, r.cq.Close())
	}
	r.queues, r.cq = nil, nil
	return err
}

func (r *rail) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", r.name, err)
}
