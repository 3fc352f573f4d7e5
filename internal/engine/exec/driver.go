package exec

import (
	"context"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// transfer is a request and the link that it was posted on.
type transfer struct {
	transport.Request
	link    *link.Link
	receive bool
	listed  bool // in driver.open
}

// driver posts and polls the transfers of the collectives.
type driver struct {
	*Env
	journal *Journal // nil in one that only explains a lost link

	ctx        context.Context
	call       Signature
	ownTimeout time.Duration // the call's, or 0
	onGPU      bool          // its messages are in device memory

	open   []*transfer // those that were unfinished when last seen
	pass   uint64      // numbers the loops over open, which visit each link once
	watch  []transport.Watch
	parker *wait.Parker
	home   wait.Home
}

func newDriver(env *Env, journal *Journal) driver {
	return driver{Env: env, journal: journal, home: wait.Home{CPU: env.PreferredCPU}}
}

func (d *driver) begin(ctx context.Context, call *Call) {
	d.ctx, d.call = ctx, call.Signature
	d.ownTimeout = call.Timeout
}

// traced runs a call and records it.
func (d *driver) traced(call *Call, run func(*Call) error) error {
	copied := *call // so that untraced calls need not escape
	event := trace.Event{Comm: d.ID, Name: call.Kind().String(), Detail: call.String(), Bytes: call.bytes(), Peer: -1, Start: time.Now()}
	err := run(&copied)
	event.End = time.Now()
	event.Seq = d.journal.Started()
	d.Trace.Record(event)
	return err
}

// interrupted returns the reason to give up the current call, if there is one.
func (d *driver) interrupted() error { return d.interruptedWaiting(d.Rank, time.Time{}) }

// interruptedWaiting is interrupted for a call that has waited for peer, with no
// progress, since the given time.
func (d *driver) interruptedWaiting(peer int, since time.Time) error {
	if err := d.stopped(); err != nil {
		return err
	}
	if fault := d.Group.Fault(); fault != nil {
		return d.outlive(fault, peer, since)
	}
	return nil
}

// stopped returns an error if the caller has cancelled or closed.
func (d *driver) stopped() error {
	if d.ctx.Err() != nil {
		return d.Abandon(d.ctx, d.call)
	}
	if d.Closed.Load() {
		d.Group.Abort(errClosedInCall)
		return errs.ErrClosed
	}
	return nil
}

func (d *driver) send(t *transfer, l *link.Link, buf []byte, tag uint64) {
	t.Tag = tag
	t.reset(l, buf, false, d.onGPU)
	l.Conn.Send(&t.Request)
	d.list(t)
}

func (d *driver) recv(t *transfer, l *link.Link, buf []byte) {
	t.reset(l, buf, true, d.onGPU)
	l.Conn.Recv(&t.Request)
	d.list(t)
}

func (t *transfer) reset(l *link.Link, buf []byte, receive, onGPU bool) {
	t.Buf, t.GPU = buf, onGPU && len(buf) > 0
	t.Done = false
	t.link = l
	t.receive = receive
}

func (d *driver) list(t *transfer) {
	if !t.Done && !t.listed {
		t.listed = true
		d.open = append(d.open, t)
	}
}

// finish waits for one transfer.
func (d *driver) finish(t *transfer) error {
	if t.Done {
		return nil
	}
	return d.wait(&goal{transfer: t, peer: t.link.Peer})
}

// finishAll waits for every transfer.
func (d *driver) finishAll() error {
	for len(d.open) > 0 {
		if err := d.finish(d.open[0]); err != nil {
			return err
		}
		d.prune()
	}
	return nil
}

// prune drops the finished transfers from the open list.
func (d *driver) prune() {
	kept := d.open[:0]
	for _, t := range d.open {
		t.listed = !t.Done
		if t.listed {
			kept = append(kept, t)
		}
	}
	d.open = kept
}

// poll polls each link that has a transfer open, once.
func (d *driver) poll() (moved bool, err error) {
	d.pass++
	finished := false
	for _, t := range d.open {
		if l := t.link; !t.Done && l.Pass != d.pass {
			var some bool
			some, l.Lost = l.Conn.Poll()
			l.Pass = d.pass
			moved = moved || some
		}
		if t.Done {
			finished = true
		} else if t.link.Lost != nil {
			return moved, d.Group.Blame(t.link.Peer, t.link.Lost, d.impatience())
		}
	}
	if finished {
		d.prune()
	}
	return moved, nil
}

// quiesce takes the caller's memory back from the transports after a failure.
func (d *driver) quiesce() {
	if d.Group.Fault() != nil {
		_ = d.Group.GiveUp(d.seq()) // the call has its error
	}
	for _, t := range d.open {
		if !t.Done {
			t.link.Abort()
		}
		t.listed = false
	}
	d.open = d.open[:0]
}

// Close releases the descriptor that waiting needs. No call may be running.
func (d *driver) Close() {
	if d.parker != nil {
		_ = d.parker.Close() // nothing is lost with an idle epoll set
	}
}
