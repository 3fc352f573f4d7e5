package sched_test

import . "github.com/weftccl/weft/internal/sched"

// The checker's memory: where a Ref points, who may touch it, and what it must
// hold at the end.

func (c *checker) locate(r *process, s *Step, ref Ref, tile int, i int32) *memory {
	at := address{space: ref.Space, owner: int32(r.rank), tile: int32(tile), index: ref.Index + i}
	region := c.l.Region
	partBytes := c.plan.Tile / c.plan.Parts
	switch ref.Space {
	case Src, Dst:
		return c.user(r, ref, tile, s.Lo+i)
	case PeerSrc, PeerDst:
		owner := c.ranks[r.group[ref.Owner]]
		return c.user(owner, Ref{Space: ref.Space - PeerSrc + Src}, tile, s.Lo+i)
	case Scratch:
		at.tile = int32(tile % r.Frames)
		if int(at.index) >= r.Scratch {
			fail("rank %d runs past its scratch", r.rank)
		}
	case Staging:
		share := region.StagingBytes / len(r.clock) &^ (PartAlign - 1)
		offset := int(ref.Owner)*share + int(at.index)*partBytes
		if !c.plan.Shared || c.plan.Inline || offset+partBytes > region.StagingBytes {
			fail("rank %d runs past the staging buffer", r.rank)
		}
		if (ref.Owner > 0 || c.l.OneRegion() && !c.plan.Lockstep) && int(at.index+1)*partBytes > share {
			fail("rank %d runs past a rank's share of the staging buffer", r.rank)
		}
		at.owner, at.index = int32(r.group[0]), int32(offset)
	case Slot:
		at.owner = int32(r.group[ref.Owner])
		if !c.plan.Inline || c.plan.Parts != 1 || int(at.index+1)*partBytes > region.SlotBytes {
			fail("rank %d runs past a slot", r.rank)
		}
	case None:
		fail("rank %d has an operand that is nowhere", r.rank)
	}
	if c.cells[at] == nil {
		c.cells[at] = &memory{}
	}
	return c.cells[at]
}

// user finds a cell of a caller's buffer, which starts with its input.
func (c *checker) user(r *process, ref Ref, tile int, part int32) *memory {
	coll := c.plan.Collective
	dstSegments, srcSegments := coll.Segments(c.l.Size())
	segments := srcSegments
	isRoot := r.rank == c.root
	if ref.Space == Dst {
		segments = dstSegments
	}
	absent := ref.Space == Dst && (coll == Reduce || coll == Gather) && !isRoot ||
		ref.Space == Src && (coll == Broadcast || coll == Scatter && !isRoot)
	if absent || int(ref.Index) >= segments || int(part) >= c.plan.Parts {
		fail("rank %d uses a buffer that it lacks", r.rank)
	}

	// Worked out apart from alias, so that the two check each other.
	inputSegment := int(ref.Index)
	isInput := ref.Space == Src || coll == Broadcast && isRoot
	if r.inPlace && coll != Broadcast && ref.Space == Dst {
		switch {
		case dstSegments < srcSegments:
			inputSegment, isInput = r.rank, true
		case dstSegments > srcSegments:
			inputSegment, isInput = 0, int(ref.Index) == r.rank
		default:
			isInput = true
		}
	}
	at := address{Dst, int32(r.rank), int32(tile), ref.Index, part}
	if isInput {
		at.space, at.index = Src, int32(inputSegment)
	}
	if c.cells[at] == nil {
		c.cells[at] = &memory{}
		if isInput {
			c.cells[at].value = input(r.rank, inputSegment, tile, int(part))
		}
	}
	return c.cells[at]
}

func shared(s Space) bool { return s == Staging || s == Slot || s == PeerSrc || s == PeerDst }

func (r *process) after(a access) bool { return r.clock[a.local] >= a.time }

func (c *checker) read(r *process, s *Step, ref Ref, tile int, i int32) *memory {
	m := c.locate(r, s, ref, tile, i)
	if m.receiving || m.count == 0 && c.plan.Collective != Barrier {
		fail("rank %d reads %+v before it holds anything", r.rank, ref)
	}
	if shared(ref.Space) {
		if !r.after(m.written) {
			fail("race: rank %d reads %+v, which local rank %d may still be writing", r.rank, ref, m.written.local)
		}
		m.read = append(m.read, access{r.local, r.clock[r.local]})
	}
	return m
}

func (c *checker) write(r *process, s *Step, ref Ref, tile int, i int32) *memory {
	m := c.locate(r, s, ref, tile, i)
	if m.receiving || m.sending > 0 {
		fail("rank %d overwrites %+v while it is in a message", r.rank, ref)
	}
	private := ref.Space == Slot || ref.Space == Staging && c.l.OneRegion() && !c.plan.Lockstep
	if ref.Space == Src || ref.Space == PeerSrc || private && int(ref.Owner) != r.local {
		fail("rank %d writes to %+v, which is not its to change", r.rank, ref)
	}
	if shared(ref.Space) {
		for _, a := range append(m.read, m.written) {
			if !r.after(a) {
				fail("race: rank %d writes %+v, which local rank %d may still be using", r.rank, ref, a.local)
			}
		}
		m.written = access{r.local, r.clock[r.local]}
		m.read = nil
	}
	return m
}

// checkResults compares every output with the collective's definition.
func (c *checker) checkResults(ordered bool) {
	coll := c.plan.Collective
	n := c.l.Size()
	if coll == Barrier {
		for _, r := range c.ranks {
			for rank := range n {
				if r.heard.Bit(rank) == 0 {
					fail("rank %d leaves the barrier without having heard of rank %d", r.rank, rank)
				}
			}
		}
		return
	}
	segments, _ := coll.Segments(n)
	for tile := range c.tiles {
		for part := range c.plan.Parts {
			sum := func(segment int) value {
				operands := make([]value, n)
				for rank := range operands {
					operands[rank] = input(rank, segment, tile, part)
				}
				return c.combined(operands)
			}
			total := sum(0)
			var first value
			for _, r := range c.ranks {
				if (coll == Reduce || coll == Gather) && r.rank != c.root {
					continue
				}
				for segment := range segments {
					got, want := c.user(r, Ref{Space: Dst, Index: int32(segment)}, tile, int32(part)).value, total
					switch coll {
					case ReduceScatter:
						want = sum(r.rank)
					case AllGather, Gather:
						want = input(segment, 0, tile, part)
					case AllToAll:
						want = input(segment, r.rank, tile, part)
					case Broadcast:
						want = input(c.root, 0, tile, part)
					case Scatter:
						want = input(c.root, r.rank, tile, part)
					default:
					}
					if r.rank == 0 {
						first = got
					}
					switch {
					case got.leaves != want.leaves || got.count != want.count:
						fail("rank %d ends with the wrong data in segment %d, tile %d, part %d", r.rank, segment, tile, part)
					case ordered && got != want:
						fail("rank %d did not reduce in rank order", r.rank)
					case coll == AllReduce && got != first:
						fail("ranks 0 and %d end with different bits", r.rank)
					}
				}
			}
		}
	}
}
