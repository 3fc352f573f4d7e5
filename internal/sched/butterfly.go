package sched

import "math/bits"

// cube is a team cut down to a power of two. Each of the first few corners
// stands for two members, of which the second sits the exchanges out.
type cube struct {
	team
	corners, doubled int
	corner           int
}

func powerOfTwoFloor(n int) int { return 1 << (bits.Len(uint(n)) - 1) }

func cubeOf(t team) cube {
	c := cube{team: t, corners: powerOfTwoFloor(t.n)}
	c.doubled = t.n - c.corners
	c.corner = max(t.me/2, t.me-c.doubled)
	return c
}

// member returns the first member that a corner stands for.
func (c cube) member(corner int) int { return corner + min(corner, c.doubled) }

// held counts the ranks behind the aligned group of size corners around corner.
func (c cube) held(corner, size int) int {
	first := corner &^ (size - 1)
	return c.before(c.member(first+size)) - c.before(c.member(first))
}

// onCube runs exchanges, which takes the given rounds and leaves the result in
// Dst, between a round that folds the spare members in and one that tells them.
func (b *builder) onCube(t team, in Ref, over span, rounds int, exchanges func(c cube, sum, arriving Ref)) {
	c, first := cubeOf(t), b.round
	paired := c.corner < c.doubled
	if paired && t.me%2 == 1 {
		b.send(t.rank(t.me-1), in, over)
		b.round = first + 1 + rounds
		b.recv(t.rank(t.me-1), dst, over)
		return
	}
	arriving := b.scratch(over.len())
	if paired {
		b.recv(t.rank(t.me+1), arriving, over)
	}
	if c.doubled > 0 {
		b.round++
	}
	if paired {
		b.combine(dst, none, over, in.of(t.weight(t.me, 1)), arriving.of(t.weight(t.me+1, 1)))
		in = dst
	}
	exchanges(c, in, arriving)
	if paired {
		b.send(t.rank(t.me+1), dst, over)
	}
}

// cubeRounds counts the rounds of onCube, whose exchanges take passes for each
// dimension.
func cubeRounds(n, passes int) int {
	corners := powerOfTwoFloor(n)
	rounds := passes * log2Ceil(corners)
	if corners < n {
		rounds += 2
	}
	return rounds
}

// doublingAllReduce swaps everything with log n partners. Both partners put the
// lower corner's operand first, so that they get the same bits.
func (b *builder) doublingAllReduce(t team, in Ref, over span) {
	b.onCube(t, in, over, cubeRounds(powerOfTwoFloor(t.n), 1), func(c cube, sum, arriving Ref) {
		for bit := 1; bit < c.corners; bit *= 2 {
			partner := c.corner ^ bit
			b.send(t.rank(c.member(partner)), sum, over)
			b.recv(t.rank(c.member(partner)), arriving, over)
			b.round++
			low, high := sum.of(c.held(c.corner, bit)), arriving.of(c.held(partner, bit))
			if partner < c.corner {
				low, high = high, low
			}
			b.combine(dst, none, over, low, high)
			sum = dst
		}
	})
}

// halvingAllReduce moves as few bytes as a ring in 2 log n hops: partners split
// what they hold until each has one finished part, then retrace their steps.
func (b *builder) halvingAllReduce(t team, in Ref, over span) {
	b.onCube(t, in, over, cubeRounds(powerOfTwoFloor(t.n), 2), func(c cube, sum, arriving Ref) {
		var halve func(bit int, held span)
		halve = func(bit int, held span) {
			if bit == c.corners {
				return
			}
			middle := held.lo + held.len()/2
			keep, give := span{held.lo, middle}, span{middle, held.hi}
			if c.corner&bit != 0 {
				keep, give = give, keep
			}
			partner := t.rank(c.member(c.corner ^ bit))
			b.send(partner, sum, give)
			b.recv(partner, arriving, keep)
			b.round++
			b.combine(dst, none, keep, sum.of(c.held(c.corner, bit)), arriving.of(c.held(c.corner^bit, bit)))
			sum = dst

			halve(2*bit, keep)

			b.send(partner, dst, keep)
			b.recv(partner, dst, give)
			b.round++
		}
		halve(1, over)
	})
}

// doublingAllGather takes log n hops for any n (Bruck's method). Block i of
// scratch holds the data of the member i places on.
func (b *builder) doublingAllGather() {
	t := b.inRingOrder(b.rank)
	blocks := b.scratch(t.n)
	b.copy(blocks, part(0), src)
	for hop := 1; hop < t.n; hop *= 2 {
		count := min(hop, t.n-hop)
		b.sendBlocks(t.peer(t.me-hop), blocks, count)
		b.recvBlocks(t.peer(t.me+hop), blocks.at(hop), count)
		b.round++
	}
	for i := range t.n {
		b.deliver(dst.at(t.peer(t.me+i)), part(0), blocks.at(i))
	}
}

// halvingReduceScatter is doublingAllGather run backwards.
func (b *builder) halvingReduceScatter() {
	t := b.inRingOrder(b.rank)
	blocks, arriving := b.scratch(t.n), b.scratch(t.n/2)
	weights := make([]int, t.n)
	for i := range t.n {
		b.copy(blocks.at(i), part(0), src.at(t.peer(t.me+i)))
		weights[i] = 1
	}
	for hop := 1 << log2Ceil(t.n) / 2; hop > 0; hop /= 2 {
		count := min(hop, t.n-hop)
		b.sendBlocks(t.peer(t.me+hop), blocks.at(hop), count)
		b.recvBlocks(t.peer(t.me-hop), arriving, count)
		b.round++
		for i := range count {
			to := blocks.at(i)
			if hop == 1 {
				to = dst
			}
			b.combine(to, none, part(0), blocks.at(i).of(weights[i]), arriving.at(i).of(weights[hop+i]))
			weights[i] += weights[hop+i]
		}
	}
}
