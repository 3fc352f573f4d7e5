package sched

import (
	"cmp"
	"slices"
)

// span is a range of parts of a tile. Outside the caller's buffers it may go on over extra blocks.
type span struct {
	lo, hi, extra int
	segment       int // needed only by a step whose operands do not show it
}

func parts(lo, hi int) span { return span{lo: lo, hi: hi} }

func part(i int) span { return parts(i, i+1) }

// times covers the same parts of count segments, side by side.
func (s span) times(count int) span { return span{lo: s.lo, hi: s.hi, extra: (count - 1) * s.len()} }

func (s span) len() int { return s.hi - s.lo }

var (
	none Ref
	src  = Ref{Space: Src}
	dst  = Ref{Space: Dst}
)

// at moves r on by i segments or blocks.
func (r Ref) at(i int) Ref {
	r.Index += int32(i)
	return r
}

// of marks r as holding the input of so many ranks.
func (r Ref) of(ranks int) Ref {
	r.Weight = int32(ranks)
	return r
}

// builder collects one rank's steps.
//
// An algorithm places its steps in numbered rounds, in any order of rounds.
// Two rules make it free of deadlock at every pipeline depth: a message is sent
// and received in the same round, and what it or a flag brings is used only
// in a later one. The builder adds the Await steps.
type builder struct {
	*Layout
	plan    Plan
	rank    int
	root    int
	inPlace bool

	round   int
	channel int // of the messages being added
	steps   []roundStep
	blocks  int
	holds   [Spaces][]int32
}

// roundStep is a step whose round has yet to be turned into a lag.
type roundStep struct {
	Step
	round int
}

func (b *builder) whole() span { return parts(0, b.plan.Parts) }

func (b *builder) add(s Step, over span) {
	s.Lo, s.Hi = int32(over.lo), int32(over.hi)
	s.Extra = int32(over.extra)
	s.Channel = int32(b.channel)
	if b.plan.Uneven {
		s.Segment = b.segmentOf(&s, over)
	}
	if len(b.steps) == cap(b.steps) {
		b.steps = slices.Grow(b.steps, len(b.steps)) // append alone grows a long slice by a quarter
	}
	b.steps = append(b.steps, roundStep{s, b.round})
}

// scratch claims private blocks and returns the first.
func (b *builder) scratch(blocks int) Ref {
	b.blocks += blocks
	return Ref{Space: Scratch, Index: int32(b.blocks - blocks)}
}

// scratchFor is scratch for blocks that each keep to one segment.
func (b *builder) scratchFor(blocks int, segment func(block int) int) Ref {
	b.assign(Scratch, blocks, segment)
	return b.scratch(blocks)
}

// assign says which segments the next blocks of a space hold, before any step names them.
func (b *builder) assign(space Space, blocks int, segment func(block int) int) {
	for i := 0; b.plan.Uneven && i < blocks; i++ {
		b.holds[space] = append(b.holds[space], int32(segment(i)))
	}
}

// segmentOf returns the segment that a step works on, or the first of them.
func (b *builder) segmentOf(s *Step, over span) int32 {
	segment := int32(over.segment)
	for _, r := range append([]Ref{s.To, s.Out}, s.From...) {
		switch {
		case b.holds[r.Space] != nil:
			return b.holds[r.Space][r.Index]
		case r.Space == Src, r.Space == Dst:
			segment = b.plan.Collective.alias(r, b.rank, b.n).Index
		}
	}
	return segment
}

func (b *builder) send(peer int, from Ref, over span) {
	b.add(Step{Action: Send, Peer: int32(peer), From: []Ref{from}}, over)
}

func (b *builder) recv(peer int, to Ref, over span) {
	b.add(Step{Action: Recv, Peer: int32(peer), To: to}, over)
}

// combine reduces from into to and out; with one operand it copies.
func (b *builder) combine(to, out Ref, over span, from ...Ref) {
	action := Combine
	if len(from) == 1 {
		action = Copy
	}
	for i := range from {
		from[i].Weight = max(from[i].Weight, 1)
	}
	b.add(Step{Action: action, To: to, Out: out, From: from}, over)
}

// copy stores what will be read again.
func (b *builder) copy(to Ref, over span, from Ref) { b.combine(to, none, over, from) }

// store writes a result that will not be read again.
func (b *builder) store(out Ref, over span, from ...Ref) { b.combine(none, out, over, from...) }

// storeOwn copies the segment that a rank addresses to itself.
func (b *builder) storeOwn(out, from Ref) {
	if !b.inPlace {
		b.store(out, part(0), from)
	}
}

func (b *builder) post() { b.add(Step{Action: Post, Phase: int32(b.round + 1)}, span{}) }

// wait blocks until a local rank has posted in the given round.
func (b *builder) wait(local, round int) {
	b.add(Step{Action: Wait, LocalRank: int32(local), Phase: int32(round + 1)}, span{})
}

// finish orders the steps, adds the waits for requests, and folds the rounds
// into a pipeline: with depth d, the rounds are cut into d runs, and each run
// works on a tile of its own. A round with slack is stretched to a whole run, so that
// its messages are awaited only when those of the next tile are posted.
func (b *builder) finish() *Schedule {
	b.steps = inOrderOf(b.steps, func(round int) int { return round })
	steps, requests := b.withAwaits()
	if b.plan.Collective == Barrier {
		// There is nothing to compute, but these steps made each send wait for the
		// receives before it.
		steps = slices.DeleteFunc(steps, func(step roundStep) bool { return step.Action == Copy || step.Action == Combine })
	}
	s := &Schedule{Steps: make([]Step, len(steps)), Frames: 1, Requests: requests, Scratch: b.blocks, holds: b.holds}
	if len(steps) == 0 {
		return s
	}

	run := b.plan.rounds
	if gaps := len(b.plan.slack); b.plan.Depth > 1 {
		run = ceilDiv(b.plan.rounds-gaps, b.plan.Depth-gaps)
		for i := range steps {
			before, _ := slices.BinarySearch(b.plan.slack, steps[i].round)
			steps[i].round += before * (run - 1)
		}
	}
	first := steps[0].round / run
	s.Frames = steps[len(steps)-1].round/run - first + 1
	if s.Frames > 1 {
		steps = inOrderOf(steps, func(round int) int { return round % run })
	}
	for i, step := range steps {
		step.Lag = int32(step.round/run - first)
		s.Steps[i] = step.Step
		if step.Action == Send || step.Action == Recv {
			s.Peers = append(s.Peers, int(step.Peer))
		}
	}
	slices.Sort(s.Peers)
	s.Peers = slices.Clone(slices.Compact(s.Peers))
	return s
}

// inOrderOf sorts steps stably by a key of their round. It counts, since a ring has several for each rank.
func inOrderOf(steps []roundStep, key func(round int) int) []roundStep {
	if slices.IsSortedFunc(steps, func(x, y roundStep) int { return cmp.Compare(key(x.round), key(y.round)) }) {
		return steps
	}
	most := 0
	for i := range steps {
		most = max(most, key(steps[i].round))
	}
	next := make([]int, most+2) // by key, where its next step goes
	for i := range steps {
		next[key(steps[i].round)+1]++
	}
	for k := range most {
		next[k+1] += next[k]
	}
	sorted := make([]roundStep, len(steps))
	for _, step := range steps {
		k := key(step.round)
		sorted[next[k]] = step
		next[k]++
	}
	return sorted
}

func ceilDiv[T int | int64](a, b T) T { return (a + b - 1) / b }
