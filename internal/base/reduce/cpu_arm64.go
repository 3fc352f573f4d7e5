package reduce

// usable lists the instruction sets of this processor, best first.
func usable() []*isa { return []*isa{neon(), portable()} }
