package sched

import (
	"cmp"
	"slices"
)

// The stages inside a host: before the one between hosts, they bring each channel's input
// to its owner, and afterwards they take its results to the ranks that want them.

// staged is a rank's view of one tile of a hierarchical algorithm.
type staged struct {
	*builder
	local    localTeam
	group    int
	segments []int // the rank whose segment each unit is, if they are segments
	channels []channelData
}

// channelData is one channel's part of a tile.
type channelData struct {
	owner  int // a local rank
	shared row // in the staging buffer

	// For the owner. The stage between hosts starts from the sum of inputs, which are in
	// rank order, and works in work.
	inputs []row
	work   row
}

func (b *builder) newStaged(segments []int) *staged {
	s := &staged{builder: b, local: b.localTeam(), group: b.groupOf[b.rank], segments: segments}
	units := b.plan.units
	for channel := range b.plan.channels {
		first, width := b.shares(channel), b.Topology.Shares[channel]
		r := row{base: Ref{Space: Staging, Index: int32(first * units)}, width: width}
		cuts := units
		if segments != nil {
			r.segments, cuts = b.n, units/b.n
		}
		r.over = parts(first*cuts, (first+width)*cuts)
		s.assignRow(Staging, r)
		c := channelData{owner: slices.Index(s.local.ranks, b.owner(s.group, channel)), shared: r, work: r}
		switch collective := b.plan.Collective; {
		case collective == AllReduce, collective == Barrier,
			s.alone() && (collective == Broadcast || collective == Reduce && b.rank == b.root):
			c.work = r.in(dst)
		case s.alone():
			c.work = s.scratchRow(r)
		}
		c.inputs = []row{c.work}
		s.channels = append(s.channels, c)
	}
	return s
}

// assignRow says that the next blocks of a space are a row like r.
func (s *staged) assignRow(space Space, r row) {
	s.assign(space, s.plan.units*r.width, func(block int) int { return s.segments[block/r.width] })
}

// scratchRow claims private blocks for a row like r.
func (s *staged) scratchRow(r row) row {
	s.assignRow(Scratch, r)
	return r.in(s.scratch(s.plan.units * r.width))
}

func (s *staged) alone() bool { return s.local.len() == 1 }

func (s *staged) wantsResult() bool {
	switch s.plan.Collective {
	case Reduce, Gather:
		return s.rank == s.root
	case Broadcast:
		return s.rank != s.root
	default:
		return true
	}
}

// owned yields the channels that this rank carries.
func (s *staged) owned(yield func(int, *channelData) bool) {
	for i := range s.channels {
		if s.channels[i].owner == s.local.me && !yield(i, &s.channels[i]) {
			return
		}
	}
}

// eachInput calls f for each stretch of Src that goes into a row.
func (s *staged) eachInput(r row, f func(unit int, from Ref, over span)) {
	if r.segments == 0 {
		f(0, src, r.over)
	}
	for unit, rank := range s.segments {
		_, over := r.at(unit, 1)
		f(unit, src.at(rank), over)
	}
}

func (s *staged) pack(r row) {
	s.eachInput(r, func(unit int, from Ref, over span) { s.copy(r.ref(unit), over, from) })
}

// inputRounds counts the rounds before every channel's owner has its input.
func (l *Layout) inputRounds(c Collective, publishes bool) int {
	if c.sums() && !publishes {
		return l.Region.Ranks - 1
	}
	return min(l.Region.Ranks-1, 1)
}

func (s *staged) bringInput() {
	switch c := s.plan.Collective; {
	case !c.sums():
		s.placeInput()
	case s.alone() && s.segments == nil:
		for _, c := range s.owned {
			c.inputs[0] = c.work.in(src)
		}
	case s.alone():
		for _, c := range s.owned {
			s.pack(c.work)
		}
	case s.plan.publishes:
		s.publishInput()
	default:
		s.sumInput()
	}
}

// placeInput puts what this rank has to spread in its place in each row.
func (s *staged) placeInput() {
	for _, c := range s.channels {
		switch collective := s.plan.Collective; {
		case collective.gathers():
			for unit, rank := range s.segments {
				if to, over := c.work.at(unit, 1); rank == s.rank {
					s.copy(to, over, src)
				}
			}
		case s.rank != s.root:
		case collective == Scatter:
			s.pack(c.work)
		case !s.alone():
			s.copy(c.work.ref(0), c.work.over, dst)
		}
	}
	s.meetOwners()
}

// meetOwners has the owners wait for every local rank, even one that brings nothing: its
// tag shows that it is not writing to the staging buffer for another call.
func (s *staged) meetOwners() {
	if s.alone() {
		return
	}
	s.post()
	s.round++
	for range s.owned {
		for local := range s.local.others {
			s.wait(local, 0)
		}
		break
	}
}

// publishInput gives each local rank a copy of the rows to put its input in. That takes
// one hop, and lets the owners add in rank order.
func (s *staged) publishInput() {
	blocks := s.shares(s.plan.channels) * s.plan.units
	for range s.local.len() {
		for _, c := range s.channels {
			s.assignRow(Staging, c.shared)
		}
	}
	for i := range s.channels {
		c := &s.channels[i]
		c.inputs = nil
		for _, base := range s.local.byRank(func(local int) Ref {
			if local == c.owner && s.segments == nil {
				return src
			}
			r := c.shared.in(c.shared.base.at((local + 1) * blocks))
			if local == s.local.me {
				s.pack(r)
			}
			return r.base
		}) {
			c.inputs = append(c.inputs, c.shared.in(base))
		}
	}
	s.meetOwners()
}

// sumInput passes each channel's row round the group, ending at its owner. The ring keeps the
// ranks of a NUMA node together, so a row leaves each node once.
func (s *staged) sumInput() {
	n, me := s.local.len(), s.local.me
	for added := range n {
		owner := (me + n - 1 - added) % n
		if !slices.ContainsFunc(s.channels, func(c channelData) bool { return c.owner == owner }) {
			continue
		}
		s.round = added
		if added > 0 {
			s.wait((me+n-1)%n, added-1)
		}
		for _, c := range s.channels {
			if c.owner != owner {
				continue
			}
			s.eachInput(c.shared, func(unit int, from Ref, over span) {
				switch block := c.shared.ref(unit); {
				case added == 0:
					s.copy(block, over, from)
				case owner == me:
					s.combine(c.work.ref(unit), none, over, block.of(added), from)
				default:
					s.combine(block, none, over, block.of(added), from)
				}
			})
		}
		if owner != me {
			s.post()
		}
	}
}

// addUp sums count units of a channel's inputs into work, after the given operands.
func (s *staged) addUp(c *channelData, first, count int, operands ...Ref) {
	for _, input := range c.inputs {
		operands = append(operands, input.ref(first))
	}
	to, over := c.work.at(first, count)
	s.combine(to, none, over, operands...)
}

// input returns the one row that holds the group's input to a channel.
func (s *staged) input(c *channelData) row {
	if len(c.inputs) == 1 {
		return c.inputs[0]
	}
	count := cmp.Or(c.work.segments, s.plan.units)
	for first := 0; first < s.plan.units; first += count {
		s.addUp(c, first, count)
	}
	return c.work
}

// takeResults has the owners publish their rows, and each rank copy what it wants of them.
func (s *staged) takeResults() {
	publishing := s.plan.rounds - 2
	s.round = publishing
	posts := false
	for _, c := range s.owned {
		posts = !s.alone()
		if posts && c.work != c.shared {
			s.copy(c.shared.ref(0), c.shared.over, dst)
		}
	}
	if posts {
		s.post()
	}
	s.round++
	if s.plan.Collective.gathers() && s.wantsResult() && !s.inPlace {
		s.store(dst.at(s.rank), s.whole(), src)
	}
	for i := range s.channels {
		c := s.channels[(i+s.local.me)%len(s.channels)] // so that they do not all read the same lines at once
		switch {
		case !s.wantsResult():
		case c.owner != s.local.me:
			s.wait(c.owner, publishing)
			s.unpack(c.shared)
		case c.work.base != dst:
			s.unpack(c.work)
		}
	}
}

func (s *staged) unpack(r row) {
	if r.segments == 0 {
		s.store(dst, r.over, r.ref(0))
	}
	for unit, rank := range s.segments {
		from, over := r.at(unit, 1)
		if gathers := s.plan.Collective.gathers(); !gathers && rank == s.rank {
			s.store(dst, over, from)
		} else if gathers && rank != s.rank {
			s.store(dst.at(rank), over, from)
		}
	}
}
