package sched

// medium is what an algorithm runs on.
type medium uint8

const (
	messages medium = iota
	board
	boardAndMessages
	nothing
)

// algorithm is one way to run one collective.
type algorithm struct {
	collective Collective
	name       string
	medium     medium

	ordered    bool // it reduces left to right in rank order, in one pass
	streams    bool // ranks start a tile before others have finished the last
	lastResort bool // it stays available when its scratch outgrows the bound

	build func(*builder)
	shape func(l *Layout, bytes int) shape

	// cost prices one tile, first alone and then behind others in a pipeline.
	cost func(l *Layout, tile int64, p Plan) (first, later int64)
}

func (a *algorithm) connectsAll() bool {
	return a.name == "star" || a.name == "direct" || a.name == "leaders"
}

// algorithms lists them all. Of two that cost the same, the earlier is chosen.
var algorithms = catalogue()

func catalogue() []algorithm {
	all := boardAlgorithms()
	for _, e := range exchanges {
		all = append(all, e.acrossHosts())
	}
	for _, e := range exchanges {
		all = append(all, e.flat())
	}
	all = append(all, messageAlgorithms()...)

	// A barrier is an allreduce of nothing.
	for _, a := range all {
		if a.collective == AllReduce && a.shape(&Layout{n: 2, mostSeats: 2, starts: []int{0, 1, 2}}, 1).parts == 1 {
			a.collective = Barrier
			all = append(all, a)
		}
	}
	for c := range Collective(Collectives) {
		all = append(all, algorithm{
			collective: c, name: "copy", medium: nothing, ordered: true, build: (*builder).alone,
			shape: func(*Layout, int) shape { return shape{parts: 1, rounds: 1, want: messageChunk} },
			cost: func(l *Layout, tile int64, _ Plan) (int64, int64) {
				return l.timed(evenly(1, 0, 0, tile, 0), 0, boardPrice)
			},
		})
	}
	return all
}

// messageChunk is the best length for a message: long enough to hide the cost
// of a system call, short enough to stay in cache until it is reduced.
const messageChunk = 1 << 20

// depth returns the tiles to keep in flight. Inside a host there is no wire to
// keep busy, and finishing one tile before the next keeps it in cache.
func (l *Layout) depth(acrossHosts int) int {
	if l.hosts == 1 {
		return 1
	}
	return acrossHosts
}

// exchange is an allreduce by messages that can run on any team: on all the
// ranks, or on each lane of a job of several hosts.
type exchange struct {
	name  string
	run   between
	shape func(members int) shape

	// work describes a tile on a team, of which crossing members share a host's
	// network link. It also returns the busiest member's bytes, if that member
	// does less than the critical path.
	work func(members, tile, crossing int64) (w work, busiest int64)
}

var exchanges = []exchange{
	{
		name: "doubling", run: (*builder).doublingAllReduce,
		shape: func(n int) shape {
			return shape{parts: 1, rounds: cubeRounds(n, 1) + 1, depth: 2, want: messageChunk, scratch: 1}
		},
		work: doublingWork,
	},
	{
		name: "ring", run: (*builder).ringAllReduce,
		shape: func(n int) shape {
			return shape{parts: n, rounds: 2*n - 1, depth: 3, want: messageChunk, scratch: ringBlocks}
		},
		work: func(n, tile, _ int64) (work, int64) {
			moved := 2 * (n - 1) * tile / n
			return evenly(n, 2*(n-1), 4*(n-1), 9*moved/4, moved), 0
		},
	},
	{
		name: "halving", run: (*builder).halvingAllReduce,
		shape: func(n int) shape {
			corners := powerOfTwoFloor(n)
			return shape{parts: corners, rounds: cubeRounds(n, 2) + 1, depth: 3, want: 2 * messageChunk / corners, scratch: corners}
		},
		work: func(n, tile, crossing int64) (work, int64) {
			corners := int64(powerOfTwoFloor(int(n)))
			hops, moved := 2*int64(log2Ceil(int(corners))), 2*(corners-1)*tile/corners
			wire := moved
			if crossing > 1 && corners < n {
				wire *= 2 // hosts no longer line up with the halves
			}
			return withSpares(evenly(corners, hops, 2*hops, 19*moved/8, wire), n-corners, tile), 0
		},
	},
	{
		name: "tree", run: (*builder).treeAllReduce,
		shape: func(n int) shape {
			rounds := 2*treeHeight(n) + 1
			return shape{parts: 2, rounds: rounds, depth: rounds, want: messageChunk / 4, scratch: 4}
		},
		work: func(n, tile, crossing int64) (work, int64) {
			hops := 2 * int64(treeHeight(int(n)))
			wire := 2 * tile * min(crossing, 2)
			return work{hops, 3 * hops, 7 * hops * tile / 4, 8 * (n - 1), 5 * (n - 1) * tile, wire}, 5 * tile
		},
	},
}

func doublingWork(n, tile, crossing int64) (work, int64) {
	corners := int64(powerOfTwoFloor(int(n)))
	hops := int64(log2Ceil(int(corners)))
	remote := max(1, hops-int64(log2Ceil(int(crossing))))
	return withSpares(evenly(corners, hops, 2*hops, 5*hops*tile/2, remote*crossing*tile), n-corners, tile), 0
}

// withSpares adds the two hops that serve the members beyond a power of two.
func withSpares(w work, spares, tile int64) work {
	if spares == 0 {
		return w
	}
	return work{w.hops + 2, w.ends + 4, w.bytes + 9*tile/2, w.allEnds + 4*spares, w.allBytes + 9*spares*tile/2, w.wire + tile}
}

// flat runs e on all the ranks.
func (e exchange) flat() algorithm {
	return algorithm{
		collective: AllReduce, name: e.name,
		build: func(b *builder) { e.run(b, b.inRingOrder(b.rank), src, b.whole()) },
		shape: func(l *Layout, _ int) shape {
			s := e.shape(l.n)
			if e.name != "tree" {
				s.depth = l.depth(s.depth)
			}
			return s
		},
		cost: func(l *Layout, tile int64, _ Plan) (int64, int64) {
			w, busiest := e.work(int64(l.n), tile, int64(l.mostOnHost))
			if l.Oversubscribed() && e.name == "ring" {
				// Its small scratch does not stay in a cache that ranks take turns at.
				w.allBytes += w.allBytes / 16
			}
			if l.hierarchical() {
				// Only the adapters near the ranks at a host's edge carry its traffic.
				w.wire += w.wire / 8
			}
			return l.timed(w, busiest, l.messagePrice())
		},
	}
}

// acrossHosts runs e between hosts, and the board inside each.
func (e exchange) acrossHosts() algorithm {
	return algorithm{
		collective: AllReduce, name: "host-" + e.name, medium: boardAndMessages,
		build: func(b *builder) { b.acrossHosts(e.run) },
		shape: func(l *Layout, bytes int) shape {
			s, room := e.shape(l.islands()), l.Room()
			s.lanes, s.summed = min(l.mostSeats, maxLanes), l.mostSeats-1
			if s.small = s.parts == 1 && bytes <= room.SlotBytes; s.small {
				s.lanes, s.summed = 1, 1
			}
			s.parts *= s.lanes
			s.scratch *= s.lanes // a lone rank owns every lane
			s.rounds += s.summed + 1
			s.bank, s.depth = s.parts, room.Stagings-1
			return s
		},
		cost: func(l *Layout, tile int64, p Plan) (int64, int64) {
			lanes, seats := int64(p.lanes), int64(l.mostSeats)
			w, busiest := e.work(int64(l.islands()), tile/lanes, 1)
			w.allEnds, w.allBytes, w.wire = w.allEnds*lanes, w.allBytes*lanes, w.wire*lanes
			first, later := l.timed(w, busiest, l.messagePrice())
			local := l.time(evenly(int64(l.n), int64(p.summed)+1, seats, 2*tile, 0), boardPrice, false)
			return first + local, max(later, local)
		},
	}
}
