package agree

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// world runs machines under a random schedule, with crashes that lose messages,
// a partition, and suspicions that are false.
type world struct {
	rng      *rand.Rand
	machines []*Machine
	inbox    [][][][]byte // by sender and receiver
	dead     []bool
	cutOff   []bool
	results  [][]int
	errs     []error
}

func newWorld(seed uint64) *world {
	rng := rand.New(rand.NewPCG(seed, 0))
	n := 2 + rng.IntN(18)
	w := &world{rng: rng, dead: make([]bool, n), cutOff: make([]bool, n), results: make([][]int, n), errs: make([]error, n)}
	for from := range n {
		w.inbox = append(w.inbox, make([][][]byte, n))
		w.machines = append(w.machines, New(from, n, func(to int, msg []byte) { w.inbox[from][to] = append(w.inbox[from][to], msg) }))
	}
	return w
}

// step gives one member a few of its messages and reports on its neighbours, and steps it.
func (w *world) step(t *testing.T, rank int) {
	m := w.machines[rank]
	if w.dead[rank] {
		return
	}
	for from := range w.machines {
		if box := w.inbox[from][rank]; len(box) > 0 && w.cutOff[from] == w.cutOff[rank] && w.rng.IntN(2) == 0 {
			if err := m.Receive(from, box[0]); err != nil {
				t.Fatal(err)
			}
			w.inbox[from][rank] = box[1:]
		}
	}
	if w.results[rank] != nil || w.errs[rank] != nil {
		m.Relay()
		return
	}
	for _, peer := range m.Neighbours() {
		switch {
		case w.rng.IntN(3) != 0:
		case w.cutOff[peer] != w.cutOff[rank]:
			m.Drop(peer, Unreachable)
		case w.dead[peer] || w.errs[peer] != nil && len(w.inbox[peer][rank]) == 0: // it has closed
			m.Drop(peer, Gone)
		}
	}
	w.results[rank], w.errs[rank] = m.Step()
}

func (w *world) kill(rank int) {
	w.dead[rank] = true
	for to, box := range w.inbox[rank] {
		w.inbox[rank][to] = box[:w.rng.IntN(len(box)+1)]
	}
}

func (w *world) finished() bool {
	for rank := range w.machines {
		if !w.dead[rank] && w.results[rank] == nil && w.errs[rank] == nil {
			return false
		}
	}
	return true
}

func TestSurvivorsAgree(t *testing.T) {
	for seed := range uint64(3000) {
		w := newWorld(seed)
		n, onlyCrashes := len(w.machines), seed%2 == 0
		for step := 0; !w.finished(); step++ {
			if step > 5000*n {
				t.Fatalf("seed %d: no outcome", seed)
			}
			w.step(t, w.rng.IntN(n))
			switch fault := w.rng.IntN(15 * n); {
			case fault == 0:
				w.kill(w.rng.IntN(n))
			case fault == 1 && !onlyCrashes && step < 10*n:
				for rank := range w.cutOff {
					w.cutOff[rank] = w.rng.IntN(3) == 0
				}
			case fault == 2:
				clear(w.cutOff)
			}
		}

		// The smallest result is the latest. Every live member of it must hold it, and
		// any other must be an earlier one, which contains it.
		var latest []int
		for _, result := range w.results {
			if result != nil && (latest == nil || len(result) < len(latest)) {
				latest = result
			}
		}
		for rank, result := range w.results {
			member := slices.Contains(latest, rank)
			switch {
			case w.dead[rank]:
			case onlyCrashes && (w.errs[rank] != nil || result == nil):
				t.Fatalf("seed %d: rank %d is alive and has no group: %v", seed, rank, w.errs[rank])
			case result == nil:
			case member && !slices.Equal(result, latest),
				slices.ContainsFunc(latest, func(r int) bool { return !slices.Contains(result, r) }):
				t.Fatalf("seed %d: rank %d decided %v, and another %v", seed, rank, result, latest)
			}
		}
	}
}

func FuzzReceive(f *testing.F) {
	f.Add(encode(kindReady, view{0: Gone, 3: Unreachable}))
	f.Add(encode(kindDecided, view{0: Gone}))
	f.Fuzz(func(t *testing.T, msg []byte) {
		m := New(1, 5, func(to int, _ []byte) {
			if to < 0 || to >= 5 || to == 1 {
				t.Errorf("sent to %d", to)
			}
		})
		_ = m.Receive(2, msg)
		if survivors, _ := m.Step(); survivors != nil && !slices.Contains(survivors, 1) {
			t.Errorf("survivors %v", survivors)
		}
	})
}
