package trace

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

var fileName = regexp.MustCompile(`^rank-\d+(\.\d+)?\.json$`)

// Job is the traces in one folder.
type Job struct {
	Ranks []Rank `json:"ranks"`

	// Missing counts the ranks below the highest that left no trace here.
	Missing int `json:"missing_ranks"`

	// Compared counts the calls that show who waited for whom.
	Compared int `json:"compared_calls"`

	// Straggler is the rank that the others wait for, or nil if none stands out.
	Straggler *int `json:"straggler"`

	// ClockShifts is what Merge adds to the times of hosts whose clocks are off.
	ClockShifts map[string]time.Duration `json:"clock_shifts_ns"`

	files []header
}

// Rank sums up one rank's calls.
type Rank struct {
	Rank    int           `json:"rank"`
	Host    string        `json:"host"`
	Calls   int           `json:"calls"`
	InCalls time.Duration `json:"in_calls_ns"`

	// Last counts the compared calls that it was the last to reach, and Delay is
	// how long the others waited for it there, on average over them.
	Last  int           `json:"arrived_last"`
	Delay time.Duration `json:"delay_caused_ns"`

	// Unfinished says that its trace breaks off: it died, or is still running.
	Unfinished bool `json:"unfinished"`
}

type callID struct{ comm, seq uint64 }

// collective is one call, over the ranks that recorded it. No rank can leave
// it before all have arrived, so the one that spent the least time in it came
// last. That needs no common clock.
type collective struct {
	ranks           int
	total, shortest time.Duration
	last            int
}

// synchronizes leaves out the rooted and point-to-point calls, which some ranks can
// finish without the others.
func synchronizes(e *Event) bool {
	switch strings.ToLower(strings.Trim(e.Name, " .")) {
	case "allreduce", "allgather", "reducescatter", "alltoall":
		return e.Seq != 0 && e.Bytes > 0
	case "barrier":
		return e.Seq != 0
	}
	return false
}

// Load reads the traces in dir and works out who waits for whom.
func Load(dir string) (*Job, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	t := tally{ranks: map[int]*Rank{}, collectives: map[callID]collective{}, clocks: clocks{}}
	job := &Job{}
	for _, entry := range entries {
		if !fileName.MatchString(entry.Name()) {
			continue
		}
		h, err := readFile(filepath.Join(dir, entry.Name()), t.add)
		if err != nil {
			return nil, err
		}
		if !h.origin.IsZero() {
			r := t.rank(&h)
			r.Unfinished = r.Unfinished || !h.closed
			job.files = append(job.files, h)
		}
	}
	if len(job.files) == 0 {
		return nil, fmt.Errorf("%s holds no trace (rank-N.json); run the job with WEFT_TRACE set to that folder", dir)
	}
	slices.SortStableFunc(job.files, func(a, b header) int { return cmp.Compare(a.rank, b.rank) })
	job.ClockShifts = t.clocks.shifts(job.files[0].host)
	t.conclude(job)
	return job, nil
}

type tally struct {
	ranks       map[int]*Rank
	collectives map[callID]collective
	clocks      clocks
}

func (t *tally) rank(h *header) *Rank {
	if t.ranks[h.rank] == nil {
		t.ranks[h.rank] = &Rank{Rank: h.rank, Host: h.host}
	}
	return t.ranks[h.rank]
}

func (t *tally) add(h *header, c call) {
	r := t.rank(h)
	took := c.End.Sub(c.Start)
	r.Calls++
	r.InCalls += took
	if !synchronizes(&c.Event) {
		return
	}
	id := callID{c.Comm, c.Seq}
	m := t.collectives[id]
	if m.ranks == 0 || took < m.shortest {
		m.shortest = took
		m.last = h.rank
	}
	m.ranks++
	m.total += took
	t.collectives[id] = m
	t.clocks.add(h.host, id, span{c.Start, c.End})
}

func (t *tally) conclude(job *Job) {
	var inCollectives time.Duration // for a rank that is not last
	for _, m := range t.collectives {
		if m.ranks < 2 {
			continue
		}
		others := (m.total - m.shortest) / time.Duration(m.ranks-1)
		t.ranks[m.last].Last++
		t.ranks[m.last].Delay += others - m.shortest
		inCollectives += others
		job.Compared++
	}
	for _, rank := range slices.Sorted(maps.Keys(t.ranks)) {
		job.Ranks = append(job.Ranks, *t.ranks[rank])
	}
	job.Missing = job.Ranks[len(job.Ranks)-1].Rank + 1 - len(job.Ranks)
	// Some rank is always last. A straggler causes over twice the delay of any other
	// rank, and over a tenth of the time that the others spend in collectives.
	worst := slices.SortedFunc(slices.Values(job.Ranks), func(a, b Rank) int { return cmp.Compare(b.Delay, a.Delay) })
	if len(worst) > 1 && worst[0].Delay > 2*worst[1].Delay && worst[0].Delay > inCollectives/10 {
		job.Straggler = &worst[0].Rank
	}
}
