package exec

import (
	"sync"
	"sync/atomic"
)

// journalRuns is how many changes of signature a journal remembers.
const journalRuns = 1024

// Journal numbers the collectives and remembers the latest, so that a peer can
// ask what this rank's call was. It stores runs of equal calls, so a repeated
// call takes no lock. Its exported methods are safe for concurrent use.
type Journal struct {
	started counter
	awaited atomic.Int32  // the rank that a parked collective waits for, plus one
	parks   atomic.Uint64 // odd while a collective is parked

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
func (j *Journal) record(s Signature) (repeated bool) {
	repeated = s == j.last && j.count > 0
	if !repeated {
		j.beginRun(s)
	}
	j.repeat()
	return repeated
}

// repeat numbers one more call of the current run.
func (j *Journal) repeat() {
	j.tag = Mix(j.tag ^ j.lastHash)
	j.started.add(1)
}

func (j *Journal) beginRun(s Signature) {
	j.mu.Lock()
	if j.runs == nil {
		j.runs = make([]run, journalRuns)
	}
	j.bytes += j.lastRunBytes(j.Started())
	j.runs[j.count%journalRuns] = run{s, j.Started() + 1}
	j.count++
	j.mu.Unlock()
	j.last, j.lastHash = s, s.hash()
}

func (j *Journal) lastRunBytes(started uint64) uint64 {
	if j.count == 0 {
		return 0
	}
	r := j.runs[(j.count-1)%journalRuns]
	return (started + 1 - r.first) * uint64(r.bytes())
}

// Started returns the number of collectives so far.
func (j *Journal) Started() uint64 { return j.started.Load() }

// Digest returns the tag of the latest collective. None may be running.
func (j *Journal) Digest() uint64 { return j.tag }

// Progress also returns the rank that a stalled collective waits for.
func (j *Journal) Progress() (started uint64, waitingOn []int) {
	if awaited := j.awaited.Load(); awaited != 0 {
		waitingOn = []int{int(awaited - 1)}
	}
	return j.Started(), waitingOn
}

// Parked returns the rank for which a collective sleeps, if one does, and a count
// that grows whenever that changes.
func (j *Journal) Parked() (peer int, changes uint64) {
	changes = j.parks.Load()
	if changes%2 == 0 {
		return -1, changes + j.Started()
	}
	return int(j.awaited.Load()) - 1, changes + j.Started()
}

// Call describes collective seq, unless it is yet to come or forgotten.
func (j *Journal) Call(seq uint64) (string, bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if seq <= j.Started() {
		for i := j.count - 1; i >= max(0, j.count-journalRuns); i-- {
			if r := j.runs[i%journalRuns]; r.first <= seq {
				return r.String(), true
			}
		}
	}
	return "", false
}

// Totals returns the calls so far, and the sum of the bytes in one block of each.
func (j *Journal) Totals() (calls, bytes uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	calls = j.Started()
	return calls, j.bytes + j.lastRunBytes(calls)
}
