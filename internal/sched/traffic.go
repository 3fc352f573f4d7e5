package sched

// Flow is what one rank sends to a peer on one channel, in one call.
type Flow struct {
	From, To, Channel int
	Messages, Bytes   int64
}

// Flows counts what a rank sends when p runs on segments of the given size.
func (l *Layout) Flows(p Plan, rank, root, bytes int) []Flow {
	full := max(0, bytes-1) / p.Tile
	var flows []Flow
	index := map[[2]int32]int{}
	for _, s := range l.Build(p, rank, root, false).Steps {
		if s.Action != Send {
			continue
		}
		key := [2]int32{s.Peer, s.Channel}
		if _, known := index[key]; !known {
			index[key] = len(flows)
			flows = append(flows, Flow{From: rank, To: int(s.Peer), Channel: int(s.Channel)})
		}
		f := &flows[index[key]]
		f.Messages += int64(full + 1)
		f.Bytes += int64(full)*int64(p.StepBytes(&s, p.Tile)) + int64(p.StepBytes(&s, bytes-full*p.Tile))
	}
	return flows
}
