package sched

import "math/bits"

// cube is a team cut down to a power of two. Each of the first few corners
// stands for two members, of which the second, a spare, takes no part in the exchanges.
type cube struct {
	team
	corners, doubled int
	corner           int
}

func powerOfTwoFloor[T int | int64](n T) T { return 1 << (bits.Len(uint(n)) - 1) }

// log2Ceil returns the number of doublings that take 1 to n or beyond.
func log2Ceil[T int | int64](n T) T { return T(bits.Len64(uint64(n - 1))) }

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
	c := cubeOf(t)
	first := b.round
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

// withSpares adds the two hops that serve the members beyond a power of two.
func withSpares(w Work, spares, tile int64) Work {
	if spares > 0 {
		w.Hops += 2
		w.Ops += 4
		w.Bytes += 9 * tile / 2 // two messages, at both ends, and one addition
		w.TotalOps += 4 * spares
		w.TotalBytes += 9 * spares * tile / 2
		w.WireBytes += tile
	}
	return w
}
