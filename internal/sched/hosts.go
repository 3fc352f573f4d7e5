package sched

// The host- algorithms cut the data into channels, and have three stages. The ranks of each
// host bring a channel's input to its owner (local.go); the owners run the stage that the
// algorithm is named for, each on its own port; and the ranks copy out the results. With h
// hosts of m ranks, the first and last add 2 steps, or m if they sum more than publishBytes.
var (
	// hostRing takes h-1 steps, twice in an allreduce, and puts the fewest bytes on every link.
	hostRing = acrossHosts(Algorithm{Name: "host-ring", Steady: true}, map[Collective]network{
		AllReduce: chains, ReduceScatter: chains, AllGather: chains, Reduce: chains, Broadcast: chains,
	})

	// hostHalving takes log h steps, twice in an allreduce. If the hosts and racks are
	// of equal sizes, it sends about as few bytes as hostRing.
	hostHalving = acrossHosts(Algorithm{Name: "host-halving"}, map[Collective]network{
		AllReduce: binomials, ReduceScatter: binomials, Reduce: scatteredBinomials,
	})

	// hostDoubling is hostHalving backwards, but for an allreduce, which sends S log h.
	hostDoubling = acrossHosts(Algorithm{Name: "host-doubling"}, map[Collective]network{
		AllReduce: doublingOnTeam, AllGather: binomials, Broadcast: scatteredBinomials,
	})

	// hostTree is tree between hosts.
	hostTree = acrossHosts(Algorithm{Name: "host-tree"}, map[Collective]network{
		AllReduce: treeOnTeam, Reduce: binomials, Broadcast: binomials, Gather: fanIn{}, Scatter: fanIn{},
	})
)

// network is the stage between hosts.
type network interface {
	// count describes it for a tile of about the given bytes in all.
	count(l *Layout, c Collective, tile int) networkShape

	// start returns the order of the units if they are segments, and what adds a
	// channel's steps from the current round on.
	start(b *builder) (segments []int, build func(s *staged, c *channelData))

	// price counts its work on a tile of the given bytes in all, as one channel.
	price(l *Layout, p Plan, tile int64) Work
}

type networkShape struct {
	units, rounds, hops int
	landing             int   // the scratch that a channel receives into, in units
	farRounds           []int // see census
	ordered             bool  // it adds up the local inputs itself
}

func acrossHosts(a Algorithm, networks map[Collective]network) *Algorithm {
	a.Medium = Hierarchical
	for c, between := range networks {
		a.methods[c] = stagedMethod(c, between)
	}
	return &a
}

func stagedMethod(c Collective, between network) method {
	return method{
		build:  func(b *builder) { b.inStages(between) },
		shape:  func(l *Layout, bytes int) shape { return l.stagedShape(between, c, bytes) },
		stages: func(l *Layout, p Plan, tile int64) []Work { return l.stagedWork(between, p, tile) },
	}
}

func (b *builder) inStages(between network) {
	segments, build := between.start(b)
	s := b.newStaged(segments)
	s.bringInput()
	for channel, c := range s.owned {
		b.round = b.inputRounds(b.plan.Collective, b.plan.publishes)
		b.channel = channel
		build(s, c)
	}
	b.channel = NoChannel
	s.takeResults()
}

const (
	// publishBytes is the largest input that a host sums in one hop.
	publishBytes = 8 << 10

	// stagedTile is the most bytes in all of a tile, where no staging buffer bounds it.
	stagedTile = 3 << 20

	// stagedDepth is the tiles in flight, where no message needs more.
	stagedDepth = 5

	// The narrowest link is idle while a pipeline fills and drains: for a few tiles if data flows
	// one way along it, and for part of one if it is used in only some rounds. So such a call is
	// cut into this many tiles, of at least leastTile.
	oneWayTiles = 128
	farTiles    = 64
	leastTile   = 64 << 10

	// DefaultHopNs is the time of a hop between hosts by TCP, where it was not measured.
	DefaultHopNs = 25_000
)

func (l *Layout) stagedShape(between network, c Collective, bytes int) shape {
	segments := c.rowSegments(l.n)
	bytes *= segments
	tile := min(bytes, stagedTile)
	net := between.count(l, c, tile)
	tiles := 1
	switch {
	case c == Broadcast, c == Reduce, net.ordered, c == AllReduce && l.sparing.hasSlow():
		tiles = oneWayTiles
	case len(net.farRounds) > 0:
		tiles = farTiles
	}
	// Of the tiles in flight, two cover the latency, and the others are being sent.
	tile = min(tile, max(bytes/tiles, leastTile, l.inFlight(net.hops)/2))
	net = between.count(l, c, tile)

	s := shape{acrossHostsPlan: acrossHostsPlan{units: net.units, channels: l.channelsFor(tile, bytes), packed: true}}
	rows := 1
	s.publishes = net.ordered || c.sums() && bytes <= publishBytes && (l.Region.Ranks+1)*net.units*PartAlign*l.shares(1) <= l.Region.StagingBytes
	if s.publishes {
		rows += l.Region.Ranks
	}
	first := l.inputRounds(c, s.publishes)
	s.rounds = first + net.rounds + 2
	s.depth = stagedDepth
	l.addSlack(&s, first, net)

	private := net.landing
	if l.someAlone && c != AllReduce && c != Broadcast {
		private += net.units
	}
	for ; ; s.channels-- {
		s.scratch = private * l.mostOwned[s.channels].shares
		if l.Region.Ranks > 1 {
			s.staging = rows * net.units * l.shares(s.channels)
		}
		if s.channels == 1 || s.scratch*s.depth*PartAlign <= ScratchBytes && s.staging*PartAlign <= l.Region.StagingBytes {
			break
		}
	}
	s.parts = l.shares(s.channels) * net.units / segments
	s.partBytes = alignPart(ceilDiv(tile, s.parts*segments))
	return s
}

// addSlack lets the messages that set the pace stay in flight while the next tile's are
// posted: all of them if they have few rounds, or else those on the narrow links.
func (l *Layout) addSlack(s *shape, first int, net networkShape) {
	most := l.Region.Stagings - 1
	slack := net.farRounds
	if net.rounds <= stagedDepth-3 {
		slack = []int{0, 1}[:net.rounds]
	}
	if len(slack) > most-2 {
		return
	}
	for _, round := range slack {
		s.slack = append(s.slack, first+round)
	}
	s.depth = min(max(s.depth, len(slack)+3), most)
}

// inFlight returns the bytes that keep the narrowest link busy over a path of so many hops.
func (l *Layout) inFlight(hops int) int {
	ns := int64(hops) * max(l.Topology.Network.HopNs, DefaultHopNs)
	mbs := l.links[hostLink].MBs
	for _, link := range l.links {
		ns += 2 * link.HopNs
		mbs = min(mbs, link.MBs)
	}
	return int(min(ns/1000, 1<<24) * min(mbs, 1<<24))
}

func (l *Layout) stagedWork(between network, p Plan, tile int64) []Work {
	c := p.Collective
	tile *= int64(c.rowSegments(l.n))
	w := between.price(l, p, tile)
	most, shares := l.mostOwned[p.channels], int64(l.shares(p.channels))
	w.Ops *= int64(most.channels)
	w.TotalOps *= int64(p.channels)
	w.Bytes = w.Bytes * int64(most.shares) / shares
	w.BusiestBytes = w.BusiestBytes * int64(most.shares) / shares
	l.usePorts(&w, p.channels)

	local := Work{InRegion: true, Unpipelined: true, Hops: 1, Ops: int64(l.Region.Ranks), Bytes: tile}
	if l.Region.Ranks > 1 {
		local.Hops += int64(l.inputRounds(c, p.publishes))
		if c == AllReduce {
			local.Bytes *= 2
		}
	} else if !c.segmented() {
		local.Bytes = 0
	}
	return []Work{w, local.onEach(int64(l.n))}
}

// usePorts slows the hosts' links down to the ports that the first channels use.
func (l *Layout) usePorts(w *Work, channels int) {
	used, all := int64(l.shares(min(channels, l.portChannels))), int64(l.shares(l.portChannels))
	for i := range w.Links[:firstLevelLink] {
		w.Links[i].MBs = ceilDiv(w.Links[i].MBs*used, all)
	}
}

// A teamAllReduce runs on the owners of each channel.

func (r teamAllReduce) count(l *Layout, _ Collective, _ int) networkShape {
	s := r.shape(l, l.groups())
	return networkShape{units: max(s.parts, 1), rounds: s.rounds - 1, hops: s.rounds - 1, landing: s.scratch}
}

func (r teamAllReduce) start(b *builder) ([]int, func(*staged, *channelData)) {
	return nil, func(s *staged, c *channelData) {
		r.build(b, b.onChannel(b.rank, b.channel), s.input(c).base, c.work.over)
	}
}

func (r teamAllReduce) price(l *Layout, _ Plan, tile int64) Work {
	w := r.work(int64(l.groups()), tile, int64(l.mostGroups))
	w.Links = l.blindLoads(w.WireBytes, w.Hops)
	return w
}
