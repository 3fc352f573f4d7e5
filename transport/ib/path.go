//go:build linux

package ib

import (
	"context"
	"errors"
	"strings"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

// path is what a connection runs over at the moment: rails, or the fallback.
type path interface {
	flow.Wire
	String() string

	arm(watch []transport.Watch) (_ []transport.Watch, ok bool)

	// outage reports a port event that has made the path useless.
	outage() error

	// confirm has the next polls find out whether what was posted got through.
	// If always, it sends something even when nothing is in doubt.
	confirm(always bool) (confirmed bool)

	// close touches no buffer after it returns. An error means that what was
	// confirmed may not arrive.
	close(ctx context.Context) error
}

// railPath is a path over RDMA.
type railPath struct {
	rails  []*rail
	queues []*queue
	qps    []flow.QP // how the session sees each of queues
	write  verbs.Write
	err    error // of a Post
}

func newRailPath(rails []*rail, counter func(device string) *flow.Counter) *railPath {
	p := &railPath{rails: rails}
	var used usage
	for _, r := range rails {
		used.add(&r.pair)
	}
	for _, r := range rails {
		r.qp.Weight = used.gbs(&r.pair) / float64(len(r.queues))
		r.qp.Counter = counter(r.port.name())
		for _, q := range r.queues {
			p.queues = append(p.queues, q)
			p.qps = append(p.qps, r.qp)
		}
	}
	return p
}

func (p *railPath) String() string {
	names := make([]string, len(p.rails))
	for i, r := range p.rails {
		names[i] = r.name
	}
	return strings.Join(names, ", ")
}

func (p *railPath) QPs() []flow.QP { return p.qps }

// Room allows for a write that is posted as two, and for confirm.
func (p *railPath) Room(qp int) bool {
	q := p.queues[qp]
	return q.posted-q.completed+3 <= sendDepth
}

func (p *railPath) Post(w *flow.Write) {
	q := p.queues[w.QP]
	p.write = verbs.Write{Src: w.Src, LKey: w.LocalKey, Addr: w.Addr, RKey: w.RemoteKey, NoInline: w.GPU}
	if w.WithImm && q.rail.adaptive && len(w.Src) > adaptiveThreshold {
		// Switches reorder only plain writes, so the immediate follows by itself.
		p.post(q, 0)
		p.write = verbs.Write{Addr: w.Addr, RKey: w.RemoteKey}
	}
	p.write.Imm, p.write.WithImm = w.Imm, w.WithImm
	p.post(q, w.Token)
}

func (p *railPath) post(q *queue, token uint32) {
	if p.err == nil {
		p.err = q.rail.wrap(q.post(&p.write, token))
	}
}

func (p *railPath) Flush() error {
	for _, q := range p.queues {
		if p.err == nil {
			p.err = q.rail.wrap(q.Flush())
		}
	}
	return p.err
}

func (p *railPath) Busy() bool { return false }

func (p *railPath) Poll(s *flow.Session) (err error) {
	for _, r := range p.rails {
		// Take all that is there, or a driver could sleep on a queue that is
		// not empty. The peer's credits bound it.
		for count := verbs.PollBatch; count == verbs.PollBatch; {
			var failure error
			count, failure = r.poll(s)
			if err == nil {
				err = r.wrap(failure)
			}
		}
	}
	return err
}

func (p *railPath) arm(watch []transport.Watch) (_ []transport.Watch, ok bool) {
	for _, r := range p.rails {
		if r.cq.Arm() != nil {
			return watch, false
		}
		watch = append(watch, transport.Watch{FD: r.cq.FD()})
	}
	return watch, true
}

func (p *railPath) outage() error {
	for _, r := range p.rails {
		if err := r.portFailure(); err != nil {
			return err
		}
	}
	return nil
}

func (p *railPath) confirm(always bool) bool {
	q := p.queues[0] // it carries every frame
	if q.signaled != q.posted || always && q.completed == q.posted {
		p.write = verbs.Write{Addr: p.qps[0].PeerAddr, RKey: p.qps[0].PeerKey, Signaled: true}
		p.post(q, 0)
	}
	return q.completed == q.posted
}

func (p *railPath) close(context.Context) error { return closeRails(p.rails) }

func closeRails(rails []*rail) (err error) {
	for _, r := range rails {
		err = errors.Join(err, r.close())
	}
	return err
}

// fallbackPath is a path over the next transport's connection.
type fallbackPath struct {
	*flow.Stream
	conn transport.Conn
}

func (p *fallbackPath) String() string { return "the fallback transport" }

func (p *fallbackPath) arm(watch []transport.Watch) ([]transport.Watch, bool) {
	return p.conn.Arm(watch)
}

func (p *fallbackPath) outage() error { return nil }

// confirm leaves the rest to the connection's own Close.
func (p *fallbackPath) confirm(bool) bool { return !p.Busy() }

func (p *fallbackPath) close(ctx context.Context) error { return p.conn.Close(ctx) }
