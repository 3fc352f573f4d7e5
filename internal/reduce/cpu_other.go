package reduce

func usable() []*assembly { return []*assembly{nil} }
