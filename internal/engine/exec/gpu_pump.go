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

func (p *pump) add(ctx context.Context, j *messageTask) {
	j.outcome.add()
	if !j.captured {
		p.begin(ctx, j)
	}
	p.tasksMu.Lock()
	defer p.tasksMu.Unlock()
	if j.captured {
		j.previous = lastWhere(p.tasks, func(other *messageTask) bool { return other.captured && other.capture == j.capture })
	}
	p.tasks = append(p.tasks, j)
	p.added = true
	if p.stopped == nil {
		p.stopped = make(chan struct{})
		go p.run()
	}
}

// begin starts a task's transfers.
func (p *pump) begin(ctx context.Context, j *messageTask) {
	j.begun = true
	j.copier.Rewind()
	for i := range j.parts {
		m := &j.parts[i]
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
		for _, j := range tasks {
			some, failure := p.advance(j, tasks)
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

func (p *pump) advance(j *messageTask, all []*messageTask) (moved bool, err error) {
	if p.Err() != nil {
		return false, nil
	}
	if j.captured && !j.begun {
		if !j.sem.Arrived() {
			p.dropIfDestroyed(j)
			return false, nil
		}
		return p.replay(j), nil
	}
	if !j.started && j.sem.Arrived() && !slices.ContainsFunc(all, j.mustFollow) {
		j.started, moved = true, true
		for i := range j.parts {
			j.parts[i].transfer.waiters.Add(1) // the stream waits, so the timeout runs
			p.paths[j.parts[i].path()].Add(1)
		}
		j.sem.Reset()
		j.sem.Start(0)
	}
	moved = j.started && j.copier.Advance() || moved
	passed := true
	for i := range j.parts {
		m := &j.parts[i]
		switch t := m.transfer; {
		case t.finished() && t.err != nil:
			return moved, t.err
		case !j.started:
		case t.finished():
			moved = m.passRest() || moved
			passed = passed && m.window.Passed == m.window.Chunks
		default:
			passed = false
			moved = p.messages.drive(t) || moved
		}
	}
	if j.started && passed && j.copier.Finish() {
		p.finish(j)
		return true, nil
	}
	return moved, nil
}

// replay begins a captured task, or else an earlier one of its graph that has yet to be matched.
func (p *pump) replay(j *messageTask) (moved bool) {
	for j.previous != nil && j.previous.replays == j.replays {
		j = j.previous
	}
	if j.begun { // the replay before is just ending
		return false
	}
	j.replays++
	j.sem.Rewind()
	p.begin(context.Background(), j)
	return true
}

// checkStreams is for a pump in which nothing has moved since some time. If a task waits for a
// peer, that is the likelier cause, and its transfer has the timeout.
func (p *pump) checkStreams(tasks []*messageTask, since time.Time) (err error) {
	if slices.ContainsFunc(tasks, (*messageTask).waitsForPeer) {
		return nil
	}
	for _, j := range tasks {
		if call := &j.parts[0].call; j.begun && err == nil {
			err = streamStalled(p.Env, call.Signature, call.Timeout, since)
		}
	}
	return err
}

func (j *messageTask) waitsForPeer() bool {
	for i := range j.parts {
		if j.started && !j.parts[i].transfer.finished() {
			return true
		}
	}
	return false
}

func (j *messageTask) mustFollow(other *messageTask) bool {
	for lane := range lanes {
		if other.started && other.spans[lane].overlaps(j.spans[lane]) {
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

func (p *pump) finish(j *messageTask) {
	j.begun, j.started = false, false
	if j.outcome != nil && len(j.parts) == 1 {
		j.outcome.status = j.parts[0].transfer.status
	}
	for i := range j.parts {
		m := &j.parts[i]
		if m.early != nil {
			putBuffer(m.early)
		}
		m.early, m.transfer = nil, nil
	}
	j.sem.Finish()
	if !j.captured {
		p.drop(j)
		j.outcome.end(nil)
	}
}

func (p *pump) drop(j *messageTask) {
	p.tasksMu.Lock()
	defer p.tasksMu.Unlock()
	p.tasks = slices.DeleteFunc(p.tasks, func(other *messageTask) bool { return other == j })
}

func (p *pump) dropIfDestroyed(j *messageTask) {
	if j.sem.DiscardIfDestroyed() {
		p.drop(j)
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
	for _, j := range tasks {
		if j.begun {
			p.Abandoned.Store(true)
			p.breakOver(err)
		}
		for i := range j.parts {
			if t := j.parts[i].transfer; t != nil {
				p.messages.end(t, err)
			}
		}
	}
	for _, j := range tasks {
		j.sem.Release()
		j.outcome.end(err)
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
