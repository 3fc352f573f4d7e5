package reduce

// usable lists the instruction sets of this processor, best first. The last is
// nil, for the Go twins.
func usable() []*assembly { return []*assembly{neon(), nil} }
