package sched

// All that turns segments, parts and blocks into bytes.

// Offset returns where r's data in step s starts, in a call on segments of the given size and a
// tile of the given size. In a caller's buffer it counts from the start of the tile in the first
// segment, and in a region from the start of r.Owner's share or slot.
func (p *Plan) Offset(r Ref, s *Step, segment, tile int) int {
	part := p.PartBytes(tile)
	switch {
	case r.Space == None:
		return 0
	case r.Space.segmented():
		return int(r.Index)*segment + int(s.Lo)*part
	case r.Space == Staging && !p.packed:
		return int(r.Index) * alignPart(part)
	default:
		return int(r.Index) * part
	}
}

// PartBytes returns the distance between the parts of a tile of the given size.
func (p *Plan) PartBytes(tile int) int {
	if p.Parts == 1 {
		return tile
	}
	return alignPart(ceilDiv(tile, p.Parts))
}

// StepBytes returns the bytes that s covers in a tile of the given size.
func (p *Plan) StepBytes(s *Step, tile int) int {
	part := p.PartBytes(tile)
	bytes := min(int(s.Hi)*part, tile) - int(s.Lo)*part
	if bytes <= 0 {
		return 0
	}
	return bytes + int(s.Extra)*part
}

func alignPart(bytes int) int { return ceilDiv(bytes, PartAlign) * PartAlign }
