package sched

// hostDirect merges the messages of direct or star for each pair of hosts: 3 steps. An all-to-all
// deals the pairs out to the channels, so with h hosts and c channels a rank has h/c peers.
var hostDirect = &Algorithm{
	Name: "host-direct", Medium: Hierarchical, ConnectsAll: true,
	needs: func(l *Layout) bool { return l.Region.Ranks > 1 },
	methods: methods{
		Gather:  stagedMethod(Gather, fanIn{direct: true}),
		Scatter: stagedMethod(Scatter, fanIn{direct: true}),
		AllToAll: {
			build: (*builder).mergedAllToAll,
			shape: func(l *Layout, _ int) shape {
				s := shape{rounds: 4, depth: 4, staging: 2 * l.Region.Ranks * l.n}
				s.channels, s.packed = len(l.Topology.Shares), true
				if l.someAlone {
					s.scratch = 2 * l.n
				}
				return s
			},
			stages: func(l *Layout, p Plan, tile int64) []Work {
				n, m := int64(l.n), int64(l.Region.Ranks)
				others := int64(l.groups() - 1)
				channels := min(int64(p.channels), others)
				peers := min(others, ceilDiv(others, channels)*int64(l.mostOwned[p.channels].channels))
				sent := m * (n - m) * tile
				w := Work{
					Hops: 1, Ops: 2 * peers, Bytes: 2 * sent * peers / others,
					TotalOps: 2 * others * (others + 1), TotalBytes: 2 * n * (n - m) * tile,
					Links: l.blindLoads(int64(l.MostOnHost)*(n-int64(l.MostOnHost))*tile, 1),
				}
				l.usePorts(&w, int(channels))
				local := Work{InRegion: true, Unpipelined: true, Hops: 2, Ops: 2 * n, Bytes: 2 * n * tile}
				return []Work{w, local.onEach(n)}
			},
		},
	},
}

// mergedAllToAll lays out the blocks that leave a group, and those that arrive, by the other
// group, then by sender, then by receiver. If it is uneven, it has a segment for each block: by
// local rank, the n that it sends and then the n that it receives.
func (b *builder) mergedAllToAll() {
	s, mine := b.localTeam(), b.groupOf[b.rank]
	m := s.len()
	leaving := Ref{Space: Staging}
	if m == 1 {
		leaving = b.scratch(2 * b.n)
	}
	arriving := leaving.at(m * b.n)
	for group := range b.groups() {
		ranks := b.group(group)
		b.assign(leaving.Space, m*len(ranks), func(i int) int { return i/len(ranks)*2*b.n + ranks[i%len(ranks)] })
	}
	b.assign(leaving.Space, m*b.n, func(i int) int { return (i%m*2+1)*b.n + b.order[i/m] })
	channel := func(group int) int { return (mine + group) % b.plan.channels }

	for group := range b.groups() {
		for i, rank := range b.group(group) {
			b.copy(leaving.at(m*b.starts[group]+s.me*len(b.group(group))+i), part(0), src.at(rank))
		}
	}
	if m > 1 {
		b.post()
	}
	b.round++
	for local := range s.others {
		b.wait(local, 0)
	}
	owners := map[int]bool{}
	for i := 1; i < b.groups(); i++ {
		group := (mine + i) % b.groups() // so that no group is everybody's first
		b.channel = channel(group)
		owner := b.owner(mine, b.channel)
		owners[owner] = true
		if owner == b.rank {
			peer, blocks := b.owner(group, b.channel), part(0).times(m*len(b.group(group)))
			b.send(peer, leaving.at(m*b.starts[group]), blocks)
			b.recv(peer, arriving.at(m*b.starts[group]), blocks)
		}
	}
	b.channel = NoChannel
	b.round++
	if m > 1 && owners[b.rank] {
		b.post()
	}
	b.round++
	for local := range s.others {
		if owners[s.ranks[local]] {
			b.wait(local, 2)
		}
	}
	for group := range b.groups() {
		from := arriving
		if group == mine {
			from = leaving
		}
		for i, rank := range b.group(group) {
			b.store(dst.at(rank), part(0), from.at(m*b.starts[group]+i*m+s.me))
		}
	}
}
