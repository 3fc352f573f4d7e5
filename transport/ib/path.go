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

	// close touches no buffer after it returns.
	close(ctx context.Context) error
}

// railPath is a path over RDMA.
type railPath struct {
	rails  []*rail
	queues []*queue // by lane
	lanes  []flow.Lane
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
		r.lane.Weight = used.gbs(&r.pair) / float64(len(r.queues))
		r.lane.Counter = counter(r.port.name())
		for _, q := range r.queues {
			p.queues, p.lanes = append(p.queues, q), append(p.lanes, r.lane)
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

func (p *railPath) Lanes() []flow.Lane { return p.lanes }

// Room allows for a write that is posted as two, and for confirm.
func (p *railPath) Room(lane int) bool {
	q := p.queues[lane]
	return q.posted-q.completed+3 <= sendDepth
}

func (p *railPath) Post(w *flow.Write) {
	q := p.queues[w.Lane]
	p.write = verbs.Write{Src: w.Src, LKey: w.LocalKey, Addr: w.Addr, RKey: w.RemoteKey}
	if w.Notify && q.rail.adaptive && len(w.Src) > adaptiveThreshold {
		// Switches reorder only plain writes, so the note follows by itself.
		p.post(q, 0)
		p.write = verbs.Write{Addr: w.Addr, RKey: w.RemoteKey}
	}
	p.write.Imm, p.write.WithImm = w.Note, w.Notify
	p.post(q, w.Token)
}

func (p *railPath) post(q *queue, token uint32) {
	if p.err == nil {
		p.err = q.rail.blame(q.post(&p.write, token))
	}
}

func (p *railPath) Flush() error {
	for _, q := range p.queues {
		if p.err == nil {
			p.err = q.rail.blame(q.Flush())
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
			if count, failure = r.poll(s); err == nil {
				err = r.blame(failure)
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
		p.write = verbs.Write{Addr: p.lanes[0].PeerAddr, RKey: p.lanes[0].PeerKey, Signaled: true}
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

// expired is a context for closing something without waiting.
func expired() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}
