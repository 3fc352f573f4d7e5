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

// pump keeps the streams of all the message jobs in step with their transfers, on one goroutine.
type pump struct {
	*Streams
	messages *Messages

	// Streams.mu guards these.
	pinned device.Ring
	listed []Call

	jobsMu  sync.Mutex
	jobs    []*messageJob
	added   bool
	stopped chan struct{} // nil unless the goroutine runs
}

func (p *pump) add(ctx context.Context, j *messageJob) {
	j.outcome.add()
	if !j.captured {
		p.begin(ctx, j)
	}
	p.jobsMu.Lock()
	defer p.jobsMu.Unlock()
	if j.captured {
		j.previous = lastWhere(p.jobs, func(other *messageJob) bool { return other.captured && other.capture == j.capture })
	}
	p.jobs = append(p.jobs, j)
	p.added = true
	if p.stopped == nil {
		p.stopped = make(chan struct{})
		go p.run()
	}
}

// begin starts a job's transfers.
func (p *pump) begin(ctx context.Context, j *messageJob) {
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
	p.jobsMu.Lock()
	stopped := p.stopped
	p.jobsMu.Unlock()
	if stopped != nil {
		<-stopped
	}
}

func (p *pump) run() {
	Background.Add(1)
	defer Background.Add(-1)
	var jobs []*messageJob
	home := wait.Home{CPU: -1}
	for backoff := p.backoff(true); ; {
		p.jobsMu.Lock()
		moved := p.added
		p.added = false
		jobs = append(jobs[:0], p.jobs...)
		// The next call is likely to come soon.
		stage := backoff.Next()
		if len(jobs) == 0 && (stage == wait.Parking || p.Closed.Load()) {
			close(p.stopped)
			p.stopped = nil
			p.jobsMu.Unlock()
			return
		}
		p.jobsMu.Unlock()

		closed := p.Closed.Load() // before the round, which ends the jobs that its caller has seen end
		var err error
		for _, j := range jobs {
			some, failure := p.advance(j, jobs)
			moved, err = moved || some, cmp.Or(err, failure)
		}
		if err == nil && !moved && stage == wait.Parking {
			err = p.checkStreams(jobs, backoff.Since())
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

func (p *pump) advance(j *messageJob, all []*messageJob) (moved bool, err error) {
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

// replay begins a captured job, or else an earlier one of its graph that has yet to be matched.
func (p *pump) replay(j *messageJob) (moved bool) {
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

// checkStreams is for a pump in which nothing has moved since some time. If a job waits for a
// peer, that is the likelier cause, and its transfer has the timeout.
func (p *pump) checkStreams(jobs []*messageJob, since time.Time) (err error) {
	if slices.ContainsFunc(jobs, (*messageJob).waitsForPeer) {
		return nil
	}
	for _, j := range jobs {
		if call := &j.parts[0].call; j.begun && err == nil {
			err = streamStalled(p.Env, call.Signature, call.Timeout, since)
		}
	}
	return err
}

func (j *messageJob) waitsForPeer() bool {
	for i := range j.parts {
		if j.started && !j.parts[i].transfer.finished() {
			return true
		}
	}
	return false
}

func (j *messageJob) mustFollow(other *messageJob) bool {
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

func (p *pump) finish(j *messageJob) {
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

func (p *pump) drop(j *messageJob) {
	p.jobsMu.Lock()
	defer p.jobsMu.Unlock()
	p.jobs = slices.DeleteFunc(p.jobs, func(other *messageJob) bool { return other == j })
}

func (p *pump) dropIfDestroyed(j *messageJob) {
	if j.sem.DiscardIfDestroyed() {
		p.drop(j)
	}
}

// failAll ends every job.
func (p *pump) failAll(err error) {
	p.jobsMu.Lock()
	jobs := p.jobs
	p.jobs = nil
	p.jobsMu.Unlock()
	if len(jobs) == 0 {
		return
	}
	err = p.device.Load().Fail(err)
	for _, j := range jobs {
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
	for _, j := range jobs {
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
