package sched

// The host- algorithms sum inside each of h hosts of m ranks, run the algorithm that
// they are named for between the hosts, and publish the result. That adds m steps to
// its own on h ranks, or 2 if the data fits in a slot. A host sends the bytes that one
// rank of that algorithm would, and a rank handles 2S bytes in the shared region.
var (
	hostDoubling = doublingOnTeam.betweenHosts("host-doubling")
	hostHalving  = halvingOnTeam.betweenHosts("host-halving")
	hostRing     = ringOnTeam.betweenHosts("host-ring")
	hostTree     = treeOnTeam.betweenHosts("host-tree")
)

// maxChannels bounds the ranks of a host that talk to the network in one call.
const maxChannels = 8

// betweenHosts runs r on each channel, and uses the shared region inside each host.
func (r teamAllReduce) betweenHosts(name string) *Algorithm {
	return &Algorithm{Name: name, Medium: Hierarchical, methods: methods{AllReduce: {
		build: func(b *builder) { b.hierarchicalAllReduce(r) },
		shape: func(l *Layout, bytes int) shape {
			s := r.shape(l, l.groups())
			s.inline = s.parts <= 1 && l.fitsSlot(bytes)
			s.channels = min(l.Region.Ranks, maxChannels)
			if s.inline {
				s.channels = 1
			}
			s.parts = max(s.parts, 1) * s.channels
			s.scratch *= s.channels // a lone rank owns every channel
			s.rounds += l.localSumRounds(s.inline) + 1
			s.staging = s.parts
			s.depth = l.Region.Stagings - 1
			return s
		},
		stages: func(l *Layout, p Plan, tile int64) []Work {
			channels := int64(p.channels)
			network := r.work(int64(l.groups()), tile/channels, 1)
			network.TotalOps *= channels
			network.TotalBytes *= channels
			network.WireBytes *= channels
			local := Work{
				InRegion: true, Unpipelined: true,
				Hops: int64(l.localSumRounds(p.Inline)) + 1, Ops: int64(l.Region.Ranks), Bytes: 2 * tile,
			}
			return []Work{network, local.onEach(int64(l.n))}
		},
	}}}
}

// localSumRounds counts the rounds before every shm group has its sums.
func (l *Layout) localSumRounds(inline bool) int {
	if inline {
		return 1
	}
	return l.Region.Ranks - 1
}

// hierarchicalAllReduce cuts the data into channels. Each has an owner in every shm
// group, who sums the group's input, runs network with the channel's other owners,
// and publishes the result. So each byte crosses the network once for each host,
// and every owner's adapters carry some of it.
func (b *builder) hierarchicalAllReduce(network teamAllReduce) {
	s := b.localTeam()
	channels := b.plan.channels
	width := b.plan.Parts / channels
	channel := func(i int) span { return span{i * width, (i + 1) * width} }
	block := func(i int) Ref { return Ref{Space: Staging, Index: int32(i * width)} }

	sum := dst
	switch {
	case s.len() == 1:
		sum = src
	case b.plan.Inline:
		block = b.outbox
		b.sumAtFirst(s)
	default:
		b.sumChannels(s, channel, block)
	}

	publishing := b.plan.rounds - 2
	for i := s.me; i < channels; i += s.len() {
		b.round = b.localSumRounds(b.plan.Inline)
		b.channel = i
		network.build(b, b.onChannel(b.rank, i), sum, channel(i))
		if s.len() > 1 {
			b.round = publishing
			b.copy(block(i), channel(i), dst)
		}
	}
	if s.len() > 1 && s.me < channels {
		b.post()
	}
	b.round = publishing + 1
	for i := range channels {
		if owner := i % s.len(); owner != s.me {
			b.wait(owner, publishing)
			b.store(dst, channel(i), block(i))
		}
	}
}

// sumAtFirst sums a small input, as a single channel, in one hop.
func (b *builder) sumAtFirst(s localTeam) {
	if s.me != 0 {
		b.publish(s, src)
		return
	}
	b.round++
	b.combine(dst, none, part(0), b.awaitPublished(s, 0, src)...)
}

// sumChannels passes each channel's block round the group, ending at its owner's Dst.
func (b *builder) sumChannels(s localTeam, channel func(int) span, block func(int) Ref) {
	n := s.len()
	for added := range n {
		owner := (s.me + n - 1 - added) % n
		if owner >= b.plan.channels {
			continue
		}
		b.round = added
		if added > 0 {
			b.wait((s.me+n-1)%n, added-1)
		}
		for i := owner; i < b.plan.channels; i += n {
			switch {
			case added == 0:
				b.copy(block(i), channel(i), src)
			case owner == s.me:
				b.combine(dst, none, channel(i), block(i).of(added), src)
			default:
				b.combine(block(i), none, channel(i), block(i).of(added), src)
			}
		}
		if owner != s.me {
			b.post()
		}
	}
}
