package sched

import "slices"

// All that turns segments, parts and blocks into bytes.

// Tile is the lengths that a schedule's steps have in one tile.
type Tile struct {
	Bytes int // of each segment, or of the longest

	// For an uneven plan only.
	segments []int
	starts   [Spaces][]int // of the blocks that keep to one segment, and their end
}

// Offset returns where r's data in step s starts. In a caller's buffer it counts from the start of
// the tile in r's segment, and in a region from the start of r.Owner's share or slot.
func (p *Plan) Offset(r Ref, s *Step, t *Tile) int {
	switch {
	case r.Space == None:
		return 0
	case r.Space.segmented():
		return int(s.Lo) * p.PartBytes(t.of(s))
	case len(t.starts[r.Space]) > 0:
		return t.starts[r.Space][r.Index]
	case r.Space == Staging && !p.packed:
		return int(r.Index) * alignPart(p.PartBytes(t.Bytes))
	default:
		return int(r.Index) * p.PartBytes(t.Bytes)
	}
}

// of returns the bytes that the tile has of a step's segment.
func (t *Tile) of(s *Step) int {
	if t.segments == nil {
		return t.Bytes
	}
	return t.segments[s.Segment]
}

// PartBytes returns the distance between the parts of so many bytes of a segment.
func (p *Plan) PartBytes(bytes int) int {
	if p.Parts == 1 {
		return bytes
	}
	return alignPart(ceilDiv(bytes, p.Parts))
}

// BytesIn returns the bytes that s covers in a tile.
func (p *Plan) BytesIn(s *Step, t *Tile) int {
	if s.Extra > 0 && t.segments != nil {
		r := s.To
		if r.Space == None {
			r = s.From[0]
		}
		return t.starts[r.Space][r.Index+s.Hi-s.Lo+s.Extra] - t.starts[r.Space][r.Index]
	}
	return p.StepBytes(s, t.of(s))
}

// StepBytes returns the bytes that s covers in a tile with so many of each segment.
func (p *Plan) StepBytes(s *Step, tile int) int {
	part := p.PartBytes(tile)
	bytes := min(int(s.Hi)*part, tile) - int(s.Lo)*part
	if bytes <= 0 {
		return 0
	}
	return bytes + int(s.Extra)*part
}

// ScratchBytes returns the private memory that s needs for a tile.
func (p *Plan) ScratchBytes(s *Schedule, t *Tile) int {
	return p.Offset(Ref{Space: Scratch, Index: int32(s.Scratch)}, nil, t)
}

// Tiles returns into how many tiles an uneven plan cuts segments of these lengths. Every
// segment is cut as often, so that all the links keep their shares from start to end.
func (p *Plan) Tiles(lengths []int) int {
	enough := max(1, ceilDiv(slices.Max(lengths), p.Tile))
	if !p.Hierarchical() {
		return enough
	}
	// Each row has every segment, so a long one may take the room that short ones leave.
	overflows := func(tiles int) bool {
		room := len(lengths) * p.PartBytes(p.Tile)
		for _, length := range lengths {
			room -= p.PartBytes(min(length, TileStride(length, tiles)))
		}
		return room < 0
	}
	few := 0
	for few+1 < enough {
		if middle := (few + enough) / 2; overflows(middle) {
			few = middle
		} else {
			enough = middle
		}
	}
	return enough
}

// TileStride returns the distance between the tiles of an uneven plan's segment.
func TileStride(length, tiles int) int { return alignPart(ceilDiv(length, tiles)) }

// Cut makes t one of so many tiles of segments of these lengths, for an uneven plan
// and its schedule. No tile needs more memory than the first.
func (p *Plan) Cut(t *Tile, s *Schedule, lengths []int, tile, tiles int) {
	t.segments = t.segments[:0]
	for _, length := range lengths {
		stride := TileStride(length, tiles)
		t.segments = append(t.segments, max(0, min(stride, length-tile*stride)))
	}
	t.Bytes = slices.Max(t.segments)
	for space, holds := range s.holds {
		starts := t.starts[space][:0] // t may have served another schedule
		if holds != nil {
			starts = append(starts, 0)
		}
		for block, segment := range holds {
			starts = append(starts, starts[block]+p.PartBytes(t.segments[segment]))
		}
		t.starts[space] = starts
	}
}

func alignPart(bytes int) int { return ceilDiv(bytes, PartAlign) * PartAlign }
