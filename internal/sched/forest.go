package sched

import (
	"cmp"
	"math/bits"
	"slices"
)

// Between hosts, a channel's data is a row of units: the ranks' segments or
// slices of them, or equal pieces of a single one.
//
// Each unit has a spanning tree over the shm groups, which enters
// every host, rack and site once. A unit is spread down its tree, or summed up it. The
// trees differ so that every link gets an equal share of the work.

// pattern is the shape of the trees.
type pattern uint8

const (
	// A chain passes through all of one node before the next, so that no host sends a unit twice.
	chains pattern = iota

	// A binomial tree joins the children of each node, the widest level first.
	binomials

	// As binomials, but the node that holds the root only hands each unit to one other.
	scatteredBinomials
)

// forest is the trees of all the units.
type forest struct {
	*hierarchy
	layout  *Layout
	pattern pattern
	units   int

	root     int   // the group that has every unit, or -1
	segments []int // or else by unit, the rank that has it
	periods  []int // or else by level, the units after which the choice of a child repeats

	// A tree has the rounds in which a unit leaves a child that does not forward, those of the
	// pattern, and those that serve the slow hosts. For each level, they start at these.
	giving, across, toSlow []int
	rounds                 int
}

// edge is a unit's way into or out of a group, as it is spread.
type edge struct {
	round    int
	inward   bool
	peer     int // a group
	unit     int
	subRanks int // of an outward edge: the ranks below it
}

const (
	// fineUnits is enough to share out among any number of children within a few percent.
	fineUnits = 32

	// mostUnits bounds the pieces of one segment, and so the time that planning takes.
	mostUnits = 2048
)

// newForest plans the trees of c. Unless the pattern sets their number, each segment is cut into
// so many pieces.
func (l *Layout) newForest(p pattern, c Collective, root, pieces int) *forest {
	f := &forest{hierarchy: l.sparing, layout: l, pattern: p, root: -1}
	if c.Rooted() {
		f.hierarchy = l.nested // a slow link carries each byte once anyway
		f.root = l.groupOf[root]
	}
	switch {
	case c.segmented():
		f.units = l.n * pieces
		f.segments = slices.Repeat(l.segmentRow(), pieces)
	case c.Rooted() && p != scatteredBinomials:
		f.units = pieces
	default:
		f.periods = f.evenPeriods()
		f.units = f.periods[f.levels()-1]
	}

	f.giving = make([]int, f.levels())
	if f.segments != nil && f.hasSlow() {
		f.rounds = 1
	}
	for level := f.levels() - 1; level >= 0 && p == scatteredBinomials; level-- {
		f.giving[level] = f.rounds
		f.rounds += min(f.mostActive[level]-1, 1)
	}
	for _, children := range f.mostActive {
		f.across = append(f.across, f.rounds)
		if p != chains {
			f.rounds += log2Ceil(children)
		}
	}
	if p == chains {
		f.rounds += f.top().groups - 1 + f.delay(f.units-1)
	}
	for _, children := range f.mostSlow {
		f.toSlow = append(f.toSlow, f.rounds)
		f.rounds += children
	}
	return f
}

// evenPeriods numbers the units in a mixed radix, with a digit for each level. The narrowest
// has the highest, so that the units which a host sends in one round lie side by side.
func (f *forest) evenPeriods() []int {
	radix := slices.Clone(f.mostActive)
	units := 1
	for level := range radix {
		if f.root >= 0 {
			radix[level] = min(radix[level], 2*fineUnits) // since the root has a peer for each
		}
		uneven := f.pattern == scatteredBinomials && radix[level] > 1 ||
			slices.ContainsFunc(f.nodes[level], func(n *node) bool { return radix[level]%len(n.active) != 0 })
		if uneven {
			radix[level] *= ceilDiv(fineUnits, units*radix[level])
		}
		units *= radix[level]
	}
	for units > mostUnits {
		largest := &radix[slices.Index(radix, slices.Max(radix))]
		units = units / *largest * (*largest / 2)
		*largest /= 2
	}
	for level := 1; level < len(radix); level++ {
		radix[level] *= radix[level-1]
	}
	return radix
}

// orderSegments lists the ranks so that the segments of one message mostly lie side by side.
func (l *Layout) orderSegments() []int {
	h := l.sparing
	row := slices.Clone(l.order)
	slices.SortStableFunc(row, func(a, b int) (order int) {
		for level := h.levels() - 1; level >= 0 && order == 0; level-- {
			order = cmp.Compare(l.alongNode(level, a, 0, 1, h.mostActive[level]), l.alongNode(level, b, 0, 1, h.mostActive[level]))
		}
		return order
	})
	return row
}

// alongNode cuts the node of a level that holds rank into equal runs, and returns the one
// that has a slice of rank's segment.
func (l *Layout) alongNode(level, rank, slice, ofSlices, runs int) int {
	n := l.nested.nodes[level][l.groupOf[rank]]
	return (2*((l.position[rank]-l.starts[n.lo])*ofSlices+slice) + 1) * runs / (2 * n.ranks * ofSlices)
}

// delay staggers the units of a chain from a root, so that they follow each other down it.
func (f *forest) delay(unit int) int {
	if f.root < 0 {
		return 0
	}
	return unit
}

// unitTree is the tree of one unit.
type unitTree struct {
	*forest
	unit   int
	source int // the group that it is spread from, or -1 for any
}

// pick chooses one of so many children of a node, evenly over the units.
func (t unitTree) pick(level, children int) int {
	switch {
	case t.segments != nil:
		return t.layout.alongNode(level, t.segments[t.unit], t.unit/t.layout.n, t.units/t.layout.n, children)
	case t.periods != nil:
		return t.unit % t.periods[level] * children / t.periods[level]
	default:
		return 0
	}
}

// circle is the children of a node that forward a unit, counted from the first to get it.
type circle struct {
	*node
	len, first int
	giver      *node // a child that has the unit and only hands it to the first, or nil
}

func (t unitTree) circle(level int, n *node) circle {
	c := circle{node: n, len: len(n.active)}
	if n.lo <= t.source && t.source < n.hi {
		child := t.nodes[level+1][t.source]
		switch {
		case child.isSlow:
		case t.pattern == scatteredBinomials && c.len > 1:
			c.len--
		default:
			c.first = child.index
			return c
		}
		c.giver = child
	}
	c.first = t.pick(level, c.len)
	return c
}

func (c circle) skips(index int) bool { return c.len < len(c.active) && index >= c.giver.index }

func (c circle) at(i int) *node {
	index := (c.first + i) % c.len
	if c.skips(index) {
		index++
	}
	return c.active[index]
}

// place undoes at.
func (c circle) place(child *node) int {
	index := child.index
	if c.skips(index) {
		index--
	}
	return (index - c.first + c.len) % c.len
}

// entry returns the group of a node from which the unit is spread inside it.
func (t unitTree) entry(level int, n *node) int {
	for ; n.hi-n.lo > 1; level++ {
		n = t.circle(level, n).at(0)
	}
	return n.lo
}

// exit returns the last group of a node along the unit's chain.
func (t unitTree) exit(level int, n *node) int {
	for ; n.hi-n.lo > 1; level++ {
		c := t.circle(level, n)
		n = c.at(c.len - 1)
	}
	return n.lo
}

// edges lists those of a group in all the trees, with the units of a message side by side.
func (f *forest) edges(group int) []edge {
	byRound := make([][]edge, f.rounds)
	add := func(e edge) { byRound[e.round] = append(byRound[e.round], e) }
	for unit := range f.units {
		t := unitTree{f, unit, f.root}
		if f.segments != nil {
			t.source = f.layout.groupOf[f.segments[unit]]
		}
		if f.pattern == chains {
			t.chainEdges(group, add)
		}
		// A group acts for each node of which it is the entry.
		for level := f.levels() - 1; level >= 0 && t.entry(level+1, f.nodes[level+1][group]) == group; level-- {
			t.levelEdges(level, group, add)
		}
	}
	for _, round := range byRound {
		slices.SortFunc(round, func(a, b edge) int { return cmp.Or(a.peer-b.peer, a.way()-b.way(), a.unit-b.unit) })
	}
	return slices.Concat(byRound...)
}

func (e edge) way() int {
	if e.inward {
		return 1
	}
	return 0
}

// chainEdges adds the edges to a group's neighbours on the chain, unless it is slow.
func (t unitTree) chainEdges(group int, add func(edge)) {
	before, after := -1, -1
	round, ranks := t.across[0]+t.delay(t.unit), t.top().ranks
	for level := range t.levels() {
		c, child := t.circle(level, t.nodes[level][group]), t.nodes[level+1][group]
		if child.isSlow {
			return
		}
		groupsBefore, ranksBefore := c.between(c.at(0), child)
		round += groupsBefore
		ranks -= ranksBefore + c.slowRanks
		place := c.place(child)
		if place > 0 {
			before = t.exit(level+1, c.at(place-1))
		}
		if place < c.len-1 {
			after = t.entry(level+1, c.at(place+1))
		}
	}
	if before >= 0 {
		add(edge{round: round - 1, inward: true, peer: before, unit: t.unit})
	}
	if after >= 0 {
		add(edge{round: round, peer: after, unit: t.unit, subRanks: ranks - len(t.layout.group(group))})
	}
}

// levelEdges adds the edges between the child of a node that holds group and the other children.
func (t unitTree) levelEdges(level, group int, add func(edge)) {
	c, child := t.circle(level, t.nodes[level][group]), t.nodes[level+1][group]
	in := func(round int, from *node) { add(edge{round, true, t.entry(level+1, from), t.unit, 0}) }
	out := func(round int, to *node, ranks int) { add(edge{round, false, t.entry(level+1, to), t.unit, ranks}) }
	switch {
	case child == c.giver:
		out(t.giving[level], c.at(0), t.top().ranks-child.ranks)
		return
	case child.isSlow:
		in(t.toSlow[level]+child.index, c.at(0))
		return
	}
	place := c.place(child)
	if place == 0 && c.giver != nil {
		in(t.giving[level], c.giver)
	}
	for _, slow := range c.slow {
		if place == 0 && slow != c.giver {
			out(t.toSlow[level]+slow.index, slow, slow.ranks)
		}
	}
	if t.pattern == chains {
		return
	}
	step := bits.Len(uint(place))
	if place > 0 {
		in(t.across[level]+step-1, c.at(place-1<<(step-1)))
	}
	for ; place+1<<step < c.len; step++ {
		ranks := 0
		for below := place + 1<<step; below < c.len; below += 2 << step {
			ranks += c.at(below).ranks
		}
		out(t.across[level]+step, c.at(place+1<<step), ranks)
	}
}

// messages yields the runs of edges that have one peer, round and direction, and consecutive units.
func (f *forest) messages(edges []edge) func(func([]edge) bool) {
	return runs(edges, func(a, b edge) bool {
		sameSlice := f.segments == nil || b.unit%f.layout.n != 0
		return a.round == b.round && a.peer == b.peer && a.inward == b.inward && a.unit+1 == b.unit && sameSlice
	})
}

// runs cuts s between the neighbours that do not join.
func runs[T any](s []T, join func(a, b T) bool) func(func([]T) bool) {
	return func(yield func([]T) bool) {
		for first, end := 0, 1; first < len(s); end++ {
			if end < len(s) && join(s[end-1], s[end]) {
				continue
			}
			if !yield(s[first:end]) {
				return
			}
			first = end
		}
	}
}
