package engine

import (
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/cacheline"
)

// journalRuns is how many changes of signature a journal remembers.
const journalRuns = 1024

// journal numbers the collectives and remembers the latest, so that a peer can
// ask what this rank's call was. It stores runs of equal calls, so a repeated
// call takes no lock.
type journal struct {
	started atomic.Uint64

	// tag digests every call so far. Ranks that once differed never match again,
	// so even a difference that no message showed comes out at a later call.
	tag      uint64
	last     Signature
	lastHash uint64

	mu    sync.Mutex
	runs  []run // a ring
	count int
	bytes uint64 // of the runs before the last
}

type run struct {
	Signature
	first uint64
}

// record numbers a call, and reports whether it repeats the one before.
func (j *journal) record(s Signature) (repeated bool) {
	seq := j.started.Load() + 1
	if repeated = s == j.last && seq > 1; !repeated {
		j.beginRun(s, seq)
	}
	j.repeat()
	return repeated
}

// repeat numbers one more call of the current run.
func (j *journal) repeat() {
	j.tag = stir(j.tag ^ j.lastHash)
	cacheline.Publish(&j.started, j.started.Load()+1)
}

func (j *journal) beginRun(s Signature, seq uint64) {
	j.mu.Lock()
	if j.runs == nil {
		j.runs = make([]run, journalRuns)
	}
	j.bytes += j.lastRunBytes(seq - 1)
	j.runs[j.count%journalRuns] = run{s, seq}
	j.count++
	j.mu.Unlock()
	j.last, j.lastHash = s, s.hash()
}

func (j *journal) lastRunBytes(started uint64) uint64 {
	if j.count == 0 {
		return 0
	}
	r := j.runs[(j.count-1)%journalRuns]
	return (started + 1 - r.first) * uint64(r.bytes())
}

// lookup returns call seq, unless it is yet to come or forgotten.
func (j *journal) lookup(seq uint64) (Signature, bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if seq <= j.started.Load() {
		for i := j.count - 1; i >= max(0, j.count-journalRuns); i-- {
			if r := j.runs[i%journalRuns]; r.first <= seq {
				return r.Signature, true
			}
		}
	}
	return Signature{}, false
}

// totals returns the calls so far and the bytes in one segment of each.
func (j *journal) totals() (calls, bytes uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	calls = j.started.Load()
	return calls, j.bytes + j.lastRunBytes(calls)
}
