//go:build linux

package ib

import (
	"errors"
	"fmt"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

var errNoLoopback = errors.New("cannot make the queue pair that flushes GPU memory")

// loopback is a flow.Loopback: for each rail of a path, a queue pair connected to
// itself. Each is made on first use, which most connections never come to.
type loopback struct {
	conn  *conn
	path  *railPath // the connection's last, which may be closed; nil if that was the fallback
	loops []*loop
}

type loop struct {
	rail *rail
	cq   *verbs.CQ
	qp   *verbs.QP
	open int
}

func (l *loopback) QPs() []flow.QP { return l.path.qps }

func (l *loopback) Post(qp int, src, dst []byte, key, token uint32) error {
	r := l.path.queues[qp].rail
	p, err := l.on(r)
	if err != nil {
		return r.wrap(err)
	}
	p.open++
	if src != nil {
		err = p.qp.Queue(&verbs.Write{Src: src, LKey: r.qp.Session.Local, Addr: flow.Address(dst), RKey: key})
	}
	read := verbs.Write{
		Read: true, Src: l.conn.mem[:1], LKey: r.qp.Session.Local, Addr: flow.Address(dst[len(dst)-1:]), RKey: key,
		ID: uint64(token), Signaled: true,
	}
	return r.wrap(errors.Join(err, p.qp.Queue(&read), p.qp.Flush()))
}

func (l *loopback) on(r *rail) (*loop, error) {
	for _, p := range l.loops {
		if p.rail == r {
			return p, nil
		}
	}
	p := &loop{rail: r}
	if err := p.connect(l.conn); err != nil {
		_ = p.close()
		if outage := r.portFailure(); outage != nil {
			return nil, outage
		}
		return nil, fmt.Errorf("%w: %w", errNoLoopback, l.conn.endpoint.explainLimit(err, queueMemory))
	}
	l.loops = append(l.loops, p)
	return p, nil
}

func (p *loop) connect(c *conn) (err error) {
	port, opts := p.rail.port, &c.endpoint.opts
	if p.cq, err = port.adapter.device.NewCQ(flow.MaxLoopback); err != nil {
		return err
	}
	p.qp, err = port.adapter.device.NewQP(verbs.QPConfig{
		CQ: p.cq, Port: port.number, PKeyIndex: opts.PKeyIndex, SendDepth: flow.MaxLoopback, RecvDepth: 1, Readable: true,
	})
	if err != nil {
		return err
	}
	near, from := p.rail.pair.address[c.end], p.rail.pair.gid[c.end]
	self := pair{address: [2]*address{near, near}, gid: [2]gid{from, from}}
	peer := self.peer(0, port.number, opts)
	peer.QPNum = p.qp.Num
	return p.qp.Connect(peer)
}

func (l *loopback) Poll(s *flow.Session) error {
	for _, p := range l.loops {
		if err := p.poll(s); err != nil {
			return p.rail.wrap(fmt.Errorf("flushing GPU memory: %w", err))
		}
	}
	return nil
}

func (p *loop) poll(s *flow.Session) error {
	for p.open > 0 {
		completions, err := p.cq.Poll()
		if len(completions) == 0 {
			return err
		}
		for i := range completions {
			if completions[i].Status != verbs.Success {
				return p.cq.Failure(&completions[i])
			}
			p.open--
			s.Flushed(uint32(completions[i].WRID))
		}
	}
	return nil
}

func (l *loopback) arm(watch []transport.Watch) (_ []transport.Watch, ok bool) {
	for _, p := range l.loops {
		if p.cq.Arm() != nil {
			return watch, false
		}
		watch = append(watch, transport.Watch{FD: p.cq.FD()})
	}
	return watch, true
}

// close touches no buffer after it returns. A later Post starts afresh.
func (l *loopback) close() {
	for _, p := range l.loops {
		_ = p.close() // nothing more can be done for it
	}
	l.loops = nil
}

func (p *loop) close() (err error) {
	if p.qp != nil {
		err = p.qp.Close()
	}
	if p.cq != nil {
		err = errors.Join(err, p.cq.Close())
	}
	return err
}
