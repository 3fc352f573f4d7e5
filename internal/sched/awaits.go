package sched

// extent is the memory that an operand covers: a range of parts of one of the
// caller's segments, or a range of scratch blocks.
type extent struct {
	buffer buffer
	lo, hi int32
}

type buffer struct {
	space   Space
	segment int32
}

// extent locates r, with an in-place call's two names for one memory made one.
func (b *builder) extent(r Ref, s *roundStep) extent {
	if !r.Space.segmented() {
		return extent{buffer{r.Space, 0}, r.Index, r.Index + s.Hi - s.Lo + s.Extra}
	}
	if b.inPlace && (r.Space == Src || r.Space == Dst) {
		r = b.plan.Collective.alias(r, b.rank, b.n)
	}
	return extent{buffer{r.Space, r.Index}, s.Lo, s.Hi}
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
	steps    []roundStep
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
	space   Space
	round   int
	peer    int32
}

// withAwaits numbers the requests and waits for each as late as it can: before
// a step that needs its memory, or else at the end of the tile. A send from the
// caller's buffer may stay open longer; the executor sees to those.
func (b *builder) withAwaits() (steps []roundStep, requests int) {
	t := tracker{steps: make([]roundStep, 0, len(b.steps)*3/2), users: map[cell][]int32{}}
	for _, s := range b.steps {
		for _, r := range s.From {
			t.clear(b.extent(r, &s), false, s.round)
		}
		for _, r := range [...]Ref{s.To, s.Out} {
			if r.Space != None {
				t.clear(b.extent(r, &s), true, s.round)
			}
		}
		switch s.Action {
		case Send:
			s.Request = t.open(b.extent(s.From[0], &s), &s)
		case Recv:
			s.Request = t.open(b.extent(s.To, &s), &s)
		case Post:
			t.publish(s.round)
		default:
		}
		t.steps = append(t.steps, s)
	}
	if len(t.steps) > 0 {
		last := min(t.steps[len(t.steps)-1].round+1, b.plan.rounds-1)
		for id, r := range t.requests {
			if r.open && (r.receive || !r.space.segmented()) {
				t.await(int32(id), last)
			}
		}
	}
	return t.steps, len(t.requests)
}

func (t *tracker) open(r extent, s *roundStep) int32 {
	id := int32(len(t.requests))
	t.requests = append(t.requests, request{open: true, receive: s.Action == Recv, space: r.buffer.space, round: s.round, peer: s.Peer})
	for i := r.lo; i < r.hi; i++ {
		t.users[cell{r.buffer, i}] = append(t.users[cell{r.buffer, i}], id)
	}
	return id
}

// publish waits for what earlier rounds receive into the staging buffer, which a flag announces.
func (t *tracker) publish(round int) {
	for id, r := range t.requests {
		if r.open && r.receive && r.space == Staging && r.round < round {
			t.await(int32(id), round)
		}
	}
}

// clear waits for the requests that stand in the way of reading or writing r.
func (t *tracker) clear(r extent, write bool, round int) {
	if len(t.requests) == 0 {
		return
	}
	for i := r.lo; i < r.hi; i++ {
		users := t.users[cell{r.buffer, i}]
		if !write {
			// A receive waits for all before it, so only the first user can be one.
			users = users[:min(len(users), 1)]
		}
		for _, id := range users {
			if q := t.requests[id]; q.open && (write || q.receive) {
				t.await(id, round)
			}
		}
		if write && len(users) > 0 {
			t.users[cell{r.buffer, i}] = users[:0]
		}
	}
}

func (t *tracker) await(id int32, round int) {
	t.requests[id].open = false
	t.steps = append(t.steps, roundStep{Step{Action: Await, Peer: t.requests[id].peer, Request: id}, round})
}
