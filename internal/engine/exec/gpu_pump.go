package exec

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/wait"
)

// pump keeps the streams of all the message tasks in step with their transfers, on one goroutine.
type pump struct {
	*Streams
	messages *Messages

	// Streams.mu guards these.
	pinned device.Ring
	listed []Call

	tasksMu sync.Mutex
	tasks   []*messageTask
	added   bool
	stopped chan struct{} // nil unless the goroutine runs
}

func (p *pump) add(ctx context.Context, t *messageTask) {
	t.outcome.add()
	if !t.captured {
		p.begin(ctx, t)
	}
	p.tasksMu.Lock()
	defer p.tasksMu.Unlock()
	if t.captured {
		t.previous = lastWhere(p.tasks, func(other *messageTask) bool { return other.captured && other.capture == t.capture })
	}
	p.tasks = append(p.tasks, t)
	p.added = true
	if p.stopped == nil {
		p.stopped = make(chan struct{})
		go p.run()
	}
}

// begin starts a task's transfers.
func (p *pump) begin(ctx context.Context, t *messageTask) {
	t.begun = true
	t.copier.Rewind()
	for i := range t.parts {
		m := &t.parts[i]
		call := m.call
		call.window = &m.window
		if m.landsEarly() {
			m.early = getBuffer(call.bytes())
			call.Dst = address(*m.early)
		}
		var err error
		if m.transfer, err = p.messages.Start(ctx, &call); err != nil {
			_ = p.device.Load().Fail(err) // the next round finds it
		}
	}
}

// wait returns when the goroutine has ended, which it does once the communicator is closed.
func (p *pump) wait() {
	p.tasksMu.Lock()
	stopped := p.stopped
	p.tasksMu.Unlock()
	if stopped != nil {
		<-stopped
	}
}

func (p *pump) run() {
	Background.Add(1)
	defer Background.Add(-1)
	var tasks []*messageTask
	home := wait.Home{CPU: -1}
	for backoff := p.backoff(true); ; {
		p.tasksMu.Lock()
		moved := p.added
		p.added = false
		tasks = append(tasks[:0], p.tasks...)
		// The next call is likely to come soon.
		stage := backoff.Next()
		if len(tasks) == 0 && (stage == wait.Parking || p.Closed.Load()) {
			close(p.stopped)
			p.stopped = nil
			p.tasksMu.Unlock()
			return
		}
		p.tasksMu.Unlock()

		closed := p.Closed.Load() // before the round, which ends the tasks that its caller has seen end
		var err error
		for _, t := range tasks {
			some, failure := p.advance(t, tasks)
			moved, err = moved || some, cmp.Or(err, failure)
		}
		if err == nil && !moved && stage == wait.Parking {
			err = p.checkStreams(tasks, backoff.Since())
		}
		if closed {
			err = cmp.Or(err, errs.ErrClosed)
		}
		if err = cmp.Or(p.Err(), err); err != nil {
			p.failAll(err)
		}
		if moved {
			backoff.Reset()
		} else {
			p.idle(stage, &backoff, &home)
		}
	}
}

func (p *pump) advance(t *messageTask, all []*messageTask) (moved bool, err error) {
	if p.Err() != nil {
		return false, nil
	}
	if t.captured && !t.begun {
		if !t.sem.Arrived() {
			p.dropIfDestroyed(t)
			return false, nil
		}
		return p.replay(t), nil
	}
	if !t.started && t.sem.Arrived() && !slices.ContainsFunc(all, t.mustFollow) {
		t.started, moved = true, true
		for i := range t.parts {
			t.parts[i].transfer.waiters.Add(1) // the stream waits, so the timeout runs
			p.paths[t.parts[i].path()].Add(1)
		}
		t.sem.Reset()
		t.sem.Start(0)
	}
	moved = t.started && t.copier.Advance() || moved
	passed := true
	for i := range t.parts {
		m := &t.parts[i]
		switch tr := m.transfer; {
		case tr.finished() && tr.err != nil:
			return moved, tr.err
		case !t.started:
		case tr.finished():
			moved = m.passRest() || moved
			passed = passed && m.window.Passed == m.window.Chunks
		default:
			passed = false
			moved = p.messages.drive(tr) || moved
		}
	}
	if t.started && passed && t.copier.Finish() {
		p.finish(t)
		return true, nil
	}
	return moved, nil
}

// replay begins a captured task, or else an earlier one of its graph that has yet to be matched.
func (p *pump) replay(t *messageTask) (moved bool) {
	for t.previous != nil && t.previous.replays == t.replays {
		t = t.previous
	}
	if t.begun { // the replay before is just ending
		return false
	}
	t.replays++
	t.sem.Rewind()
	p.begin(context.Background(), t)
	return true
}

// checkStreams is for a pump in which nothing has moved since some time. If a task waits for a
// peer, that is the likelier cause, and its transfer has the timeout.
func (p *pump) checkStreams(tasks []*messageTask, since time.Time) (err error) {
	if slices.ContainsFunc(tasks, (*messageTask).waitsForPeer) {
		return nil
	}
	for _, t := range tasks {
		if call := &t.parts[0].call; t.begun && err == nil {
			err = streamStalled(p.Env, call.Signature, call.Timeout, since)
		}
	}
	return err
}

func (t *messageTask) waitsForPeer() bool {
	for i := range t.parts {
		if t.started && !t.parts[i].transfer.finished() {
			return true
		}
	}
	return false
}

func (t *messageTask) mustFollow(other *messageTask) bool {
	for lane := range lanes {
		if other.started && other.spans[lane].overlaps(t.spans[lane]) {
			return true
		}
	}
	return false
}

// passRest hands the stream what is left of a message whose transfer has finished.
func (m *gpuMessage) passRest() (moved bool) {
	for w := &m.window; w.Passed < w.Chunks && w.Ready(w.Passed); moved = true {
		if m.early != nil && len(w.Blocks) > 0 {
			at := w.Passed * w.Blocks[0].Chunk
			copy(w.Piece(&w.Blocks[0], at), (*m.early)[at:])
		}
		w.Pass(w.Passed + 1)
	}
	return moved
}

func (p *pump) finish(t *messageTask) {
	t.begun, t.started = false, false
	if t.outcome != nil && len(t.parts) == 1 {
		t.outcome.status = t.parts[0].transfer.status
	}
	for i := range t.parts {
		m := &t.parts[i]
		if m.early != nil {
			putBuffer(m.early)
		}
		m.early, m.transfer = nil, nil
	}
	t.sem.Finish()
	if !t.captured {
		p.drop(t)
		t.outcome.end(nil)
	}
}

func (p *pump) drop(t *messageTask) {
	p.tasksMu.Lock()
	defer p.tasksMu.Unlock()
	p.tasks = slices.DeleteFunc(p.tasks, func(other *messageTask) bool { return other == t })
}

func (p *pump) dropIfDestroyed(t *messageTask) {
	if t.sem.DiscardIfDestroyed() {
		p.drop(t)
	}
}

// failAll ends every task.
func (p *pump) failAll(err error) {
	p.tasksMu.Lock()
	tasks := p.tasks
	p.tasks = nil
	p.tasksMu.Unlock()
	if len(tasks) == 0 {
		return
	}
	err = p.device.Load().Fail(err)
	for _, t := range tasks {
		if t.begun {
			p.Abandoned.Store(true)
			p.breakOver(err)
		}
		for i := range t.parts {
			if tr := t.parts[i].transfer; tr != nil {
				p.messages.end(tr, err)
			}
		}
	}
	for _, t := range tasks {
		t.sem.Release()
		t.outcome.end(err)
	}
}

// breakOver tells the peers of an error that they may not know of, as that of a cancelled receive.
func (p *pump) breakOver(err error) {
	switch {
	case p.Group.Fault() != nil:
	case errors.Is(err, errs.ErrClosed):
		p.Group.Abort(errClosedInCall)
	default:
		p.Group.Abort(err)
	}
}
