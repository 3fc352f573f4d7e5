package sched_test

import (
	"fmt"
	"math/big"
	"slices"

	. "github.com/weftccl/weft/internal/sched"
)

// The checker runs all the ranks' schedules on symbols in place of numbers. It
// assumes no buffering: a send finishes only when its receive is posted.

// value is a symbolic block.
type value struct {
	expr   uint64 // a hash of the whole expression, order of operands included
	leaves uint64 // a hash of the multiset of inputs in it
	count  int32
}

func mix(a, b uint64) uint64 {
	x := (a ^ b<<1 ^ b>>7) * 0x9e3779b97f4a7c15
	x = (x ^ x>>29 + b) * 0xbf58476d1ce4e5b9
	return x ^ x>>32
}

func input(rank, segment, tile, part int) value {
	h := mix(mix(mix(mix(1, uint64(rank)), uint64(segment)), uint64(tile)), uint64(part))
	return value{h, h, 1}
}

// combined differs for one pass over three operands and two passes over two,
// as the bits of half types do, unless the algorithm admits to rounding on the way.
func (c *checker) combined(operands []value) value {
	for c.algorithm.RoundsEachHost && len(operands) > 2 {
		operands = append([]value{c.combined(operands[:2])}, operands[2:]...)
	}
	if len(operands) == 1 {
		return operands[0]
	}
	var v value
	for _, o := range operands {
		v = value{mix(v.expr, o.expr), v.leaves + o.leaves, v.count + o.count}
	}
	return v
}

type address struct {
	space             Space
	owner             int32 // a rank, or for a staging buffer its shm group's first
	tile, index, part int32
}

// access is a moment in one rank's history.
type access struct{ local, time int }

type memory struct {
	value
	sending   int
	receiving bool

	written access // in shared memory
	read    []access
}

type transfer struct {
	cells   []*memory
	parts   [4]int32 // and the channel
	tile    int
	receive bool
	matched bool
	shared  bool     // its memory
	heard   *big.Int // what its sender had heard
}

type process struct {
	*Schedule
	rank, local int
	group       []int
	inPlace     bool

	iteration, pc int
	finished      int // tiles
	requests      map[[2]int32]*transfer

	clock  []int // by local rank: how much of each history happened before now
	starts []int // by tile: its own clock when it began
	posts  map[[2]int32][]int
	phase  map[int32]int32

	// heard has a bit for each rank known to have made the call.
	heard       *big.Int
	heardAtPost map[int32]*big.Int
}

func (r *process) hear(ranks *big.Int) {
	if ranks != nil {
		r.heard = new(big.Int).Or(r.heard, ranks)
	}
}

type checker struct {
	l         *Layout
	plan      Plan
	algorithm *Algorithm
	root      int
	tiles     int

	ranks   []*process
	cells   map[address]*memory
	pending map[[2]int][]*transfer // unmatched, by sender and receiver
	wake    []int
}

type flaw string

func fail(format string, args ...any) { panic(flaw(fmt.Sprintf(format, args...))) }

// check proves the schedules right, free of races and free of deadlock.
func check(l *Layout, a *Algorithm, p Plan, root, tiles int, schedule func(rank int) (s *Schedule, inPlace bool)) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case flaw:
			err = fmt.Errorf("%s", string(r))
		default:
			panic(r)
		}
	}()
	c := &checker{l: l, algorithm: a, plan: p, root: root, tiles: tiles, cells: map[address]*memory{}, pending: map[[2]int][]*transfer{}}
	for rank := range l.Size() {
		group, local := l.ShmGroup(rank)
		r := &process{
			rank: rank, group: group, local: local, clock: make([]int, len(group)),
			requests: map[[2]int32]*transfer{}, posts: map[[2]int32][]int{}, phase: map[int32]int32{},
			heard: new(big.Int).SetBit(new(big.Int), rank, 1), heardAtPost: map[int32]*big.Int{},
		}
		r.Schedule, r.inPlace = schedule(rank)
		r.clock[local] = 1
		c.ranks = append(c.ranks, r)
		c.wake = append(c.wake, rank)
	}
	c.runAll()
	c.checkResults(a.Ordered)
	return nil
}

func (c *checker) runAll() {
	for len(c.wake) > 0 {
		batch := c.wake
		c.wake = nil
		slices.Sort(batch)
		for _, rank := range slices.Compact(batch) {
			c.run(c.ranks[rank])
		}
	}
	for _, r := range c.ranks {
		if r.finished < c.tiles {
			fail("deadlock: rank %d is stuck at step %d of iteration %d", r.rank, r.pc, r.iteration)
		}
		for key, t := range r.requests {
			if !t.matched || t.receive {
				fail("rank %d ends with request %d open", r.rank, key[1])
			}
		}
	}
}

func (c *checker) inRegion(r *process) bool { return c.plan.Shared && len(r.clock) > 1 }

func (c *checker) wakeGroup(r *process) { c.wake = append(c.wake, r.group...) }

// run advances a rank until it has to wait.
func (c *checker) run(r *process) {
	for ; r.finished < c.tiles; r.iteration++ {
		if len(r.starts) == r.iteration && r.iteration < c.tiles && !c.begin(r) {
			return
		}
		for ; r.pc < len(r.Steps); r.pc++ {
			s := &r.Steps[r.pc]
			if tile := r.iteration - int(s.Lag); tile >= 0 && tile < c.tiles && !c.step(r, s, tile) {
				return
			}
		}
		if r.iteration >= r.Frames-1 {
			c.end(r)
		}
		r.pc = 0
	}
}

// begin opens a tile, once the staging buffer that it needs is free.
func (c *checker) begin(r *process) bool {
	if c.inRegion(r) {
		region := c.l.Region
		stagings := region.Stagings - region.LockstepStagings
		if c.plan.Lockstep {
			stagings = region.LockstepStagings
		}
		for _, rank := range r.group {
			if c.ranks[rank].finished <= r.iteration-stagings {
				return false
			}
		}
	}
	r.clock[r.local]++
	r.starts = append(r.starts, r.clock[r.local])
	return true
}

func (c *checker) end(r *process) {
	tile := r.finished
	r.finished++
	if !c.inRegion(r) {
		return
	}
	for _, t := range r.requests {
		if t.shared && t.tile == tile {
			fail("rank %d ends tile %d with its staging buffer in a message", r.rank, tile)
		}
	}
	c.wakeGroup(r)
	for local, rank := range r.group {
		other := c.ranks[rank]
		if c.plan.Lockstep && (r.Frames > 1 || len(other.starts) <= tile || r.clock[local] < other.starts[tile]) {
			fail("not in lockstep: rank %d ends tile %d before it knows that rank %d began it", r.rank, tile, rank)
		}
	}
}

func (c *checker) step(r *process, s *Step, tile int) bool {
	request := [2]int32{int32(tile % r.Frames), s.Request}
	switch s.Action {
	case Send, Recv:
		if !c.await(r, request) {
			return false
		}
		r.requests[request] = c.post(r, s, tile)
	case Await:
		return c.await(r, request)
	case Post:
		if s.Phase <= r.phase[int32(tile)] {
			fail("rank %d lowers its flag", r.rank)
		}
		r.phase[int32(tile)] = s.Phase
		r.posts[[2]int32{int32(tile), s.Phase}] = slices.Clone(r.clock)
		r.clock[r.local]++
		r.heardAtPost[s.Phase] = r.heard
		c.wakeGroup(r)
	case Wait:
		poster := c.ranks[r.group[s.LocalRank]]
		clock, ok := poster.posts[[2]int32{int32(tile), s.Phase}]
		if c.plan.Collective == Barrier {
			r.hear(poster.heardAtPost[s.Phase])
		}
		for local := range clock {
			r.clock[local] = max(r.clock[local], clock[local])
		}
		return ok
	case Copy, Combine:
		c.compute(r, s, tile)
	}
	return true
}

func (c *checker) await(r *process, request [2]int32) bool {
	t := r.requests[request]
	if t == nil || !t.matched {
		return t == nil
	}
	for _, m := range t.cells {
		if t.receive {
			m.receiving = false
		} else {
			m.sending--
		}
		// A transport may touch shared memory at any time up to here.
		if now := (access{r.local, r.clock[r.local]}); t.shared && t.receive {
			m.written = now
		} else if t.shared {
			m.read = append(m.read, now)
		}
	}
	if t.receive && c.plan.Collective == Barrier {
		r.hear(t.heard)
	}
	delete(r.requests, request)
	return true
}

func (c *checker) post(r *process, s *Step, tile int) *transfer {
	t := &transfer{parts: [4]int32{s.Lo, s.Hi, s.Extra, s.Channel}, tile: tile, receive: s.Action == Recv, heard: r.heard}
	t.shared = shared(s.To.Space) || !t.receive && shared(s.From[0].Space)
	if int(s.Request) >= r.Requests || !slices.Contains(r.Peers, int(s.Peer)) || int(s.Peer) == r.rank {
		fail("rank %d posts request %d to rank %d, which its schedule does not declare", r.rank, s.Request, s.Peer)
	}
	pair := [2]int{r.rank, int(s.Peer)}
	for i := range s.Hi - s.Lo + s.Extra {
		if t.receive {
			t.cells = append(t.cells, c.write(r, s, s.To, tile, i))
			t.cells[i].receiving = true
			pair = [2]int{int(s.Peer), r.rank}
		} else {
			t.cells = append(t.cells, c.read(r, s, s.From[0], tile, i))
			t.cells[i].sending++
		}
	}
	queue := c.pending[pair]
	if len(queue) == 0 || queue[0].receive == t.receive {
		c.pending[pair] = append(queue, t)
		return t
	}
	from, to := queue[0], t
	c.pending[pair] = queue[1:]
	if from.receive {
		from, to = to, from
	}
	if from.parts != to.parts || from.tile != to.tile {
		fail("rank %d sends parts %v of tile %d, but rank %d expects %v of tile %d", pair[0], from.parts, from.tile, pair[1], to.parts, to.tile)
	}
	for i := range from.cells {
		to.cells[i].value = from.cells[i].value
	}
	to.heard = from.heard
	from.matched, to.matched = true, true
	c.wake = append(c.wake, int(s.Peer))
	return t
}

func (c *checker) compute(r *process, s *Step, tile int) {
	operands := make([]value, len(s.From))
	for i := range s.Hi - s.Lo + s.Extra {
		for k, ref := range s.From {
			operands[k] = c.read(r, s, ref, tile, i).value
			if s.Action == Combine && operands[k].count != ref.Weight {
				fail("rank %d gives weight %d to an operand of %d ranks", r.rank, ref.Weight, operands[k].count)
			}
		}
		for _, ref := range []Ref{s.To, s.Out} {
			if ref.Space != None {
				c.write(r, s, ref, tile, i).value = c.combined(operands)
			}
		}
	}
}
