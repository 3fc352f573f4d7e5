package sched

// region is the memory that an operand covers: a range of parts of one of the
// caller's segments, or a range of scratch blocks.
type region struct {
	buffer buffer
	lo, hi int32
}

type buffer struct {
	space   Space
	segment int32
}

// region locates r, with an in-place call's two names for one memory made one.
func (b *builder) region(r Ref, s *Step) region {
	if !r.Space.segmented() {
		return region{buffer{r.Space, 0}, r.Index, r.Index + s.Hi - s.Lo + s.Extra}
	}
	if b.inPlace && (r.Space == Src || r.Space == Dst) {
		r = b.plan.Collective.alias(r, b.rank, b.n)
	}
	return region{buffer{r.Space, r.Index}, s.Lo, s.Hi}
}

// alias gives an in-place call's Src or Dst as a segment of the longer buffer,
// which it calls Dst. The shorter buffer is the rank's own segment of it.
func (c Collective) alias(r Ref, rank, n int) Ref {
	dstSegments, srcSegments := c.Segments(n)
	if r.Space == Src && srcSegments < dstSegments || r.Space == Dst && dstSegments < srcSegments {
		r.Index = int32(rank)
	}
	r.Space = Dst
	return r
}

// tracker follows the open requests through a list of steps.
type tracker struct {
	steps    []Step
	requests []request
	users    map[cell][]int32 // the requests that have touched each cell
}

type cell struct {
	buffer buffer
	index  int32
}

type request struct {
	open    bool
	receive bool
	private bool // it uses scratch, which the next tile needs
	peer    int32
}

// withAwaits numbers the requests and waits for each as late as it can: before
// a step that needs its memory, or else at the end of the tile. A send from the
// caller's buffer may stay open longer; the executor sees to those.
func (b *builder) withAwaits() (steps []Step, requests int) {
	t := tracker{steps: make([]Step, 0, len(b.steps)*3/2), users: map[cell][]int32{}}
	for _, s := range b.steps {
		for _, r := range s.From {
			t.clear(b.region(r, &s), false, s.Lag)
		}
		for _, r := range [...]Ref{s.To, s.Out} {
			if r.Space != None {
				t.clear(b.region(r, &s), true, s.Lag)
			}
		}
		switch s.Action {
		case Send:
			s.Index = t.open(b.region(s.From[0], &s), &s)
		case Recv:
			s.Index = t.open(b.region(s.To, &s), &s)
		default:
		}
		t.steps = append(t.steps, s)
	}
	if len(t.steps) > 0 {
		last := min(t.steps[len(t.steps)-1].Lag+1, int32(b.plan.rounds-1))
		for slot, r := range t.requests {
			if r.open && (r.receive || r.private) {
				t.await(int32(slot), last)
			}
		}
	}
	return t.steps, len(t.requests)
}

func (t *tracker) open(r region, s *Step) int32 {
	slot := int32(len(t.requests))
	t.requests = append(t.requests, request{open: true, receive: s.Action == Recv, private: r.buffer.space == Scratch, peer: s.Peer})
	for i := r.lo; i < r.hi; i++ {
		t.users[cell{r.buffer, i}] = append(t.users[cell{r.buffer, i}], slot)
	}
	return slot
}

// clear waits for the requests that stand in the way of reading or writing r.
func (t *tracker) clear(r region, write bool, round int32) {
	if len(t.requests) == 0 {
		return
	}
	for i := r.lo; i < r.hi; i++ {
		users := t.users[cell{r.buffer, i}]
		if !write {
			// A receive waits for all before it, so only the first user can be one.
			users = users[:min(len(users), 1)]
		}
		for _, slot := range users {
			if q := t.requests[slot]; q.open && (write || q.receive) {
				t.await(slot, round)
			}
		}
		if write && len(users) > 0 {
			t.users[cell{r.buffer, i}] = users[:0]
		}
	}
}

func (t *tracker) await(slot, round int32) {
	t.requests[slot].open = false
	t.steps = append(t.steps, Step{Action: Await, Lag: round, Peer: t.requests[slot].peer, Index: slot})
}
