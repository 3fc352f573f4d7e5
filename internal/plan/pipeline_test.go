package plan

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/sched"
)

// simulation runs one call's schedules as the executor does, on links that the messages in
// flight share fairly. Processors take no time, and nothing is buffered: a message moves only
// once both ends have posted it. So it shows how well the schedules keep a link busy.
type simulation struct {
	call
	chosen sched.Plan
	tiles  int
	path   func(from, to, channel int) []string // the links that a message crosses
	mbs    map[string]float64

	now         float64 // µs
	runners     []*runner
	connections []*connection
	byEnds      map[[3]int]*connection
	arriving    []*message
}

const simulatedHop = 30 // µs

type runner struct {
	*sched.Schedule
	rank, iteration, step, finished int

	requests map[[2]int]*message // by frame and number
	phases   map[int]int32       // by tile
}

type message struct{ left, arrives float64 }

type connection struct {
	links          []string
	queue          []*message
	sent, received int // how many of the queue each end has posted
	done           int
	mbs            float64
}

// seconds runs the call to its end.
func (s *simulation) seconds() float64 {
	s.chosen, s.byEnds = s.plan(), map[[3]int]*connection{}
	s.tiles = (s.segment() + s.chosen.Tile - 1) / s.chosen.Tile
	for rank := range s.ranks {
		s.runners = append(s.runners, &runner{
			Schedule: s.Build(s.chosen, rank, s.root, false), rank: rank, requests: map[[2]int]*message{}, phases: map[int]int32{},
		})
	}
	for {
		for moved := true; moved; {
			moved = false
			for _, r := range s.runners {
				moved = s.advance(r) || moved
			}
		}
		if !s.flow() {
			return s.now / 1e6
		}
	}
}

func (s *simulation) advance(r *runner) (moved bool) {
	group, _ := s.ShmGroup(r.rank)
	behind := func(rank int) bool { return s.runners[rank].finished <= r.iteration-s.Layout.Region.Stagings }
	for ; r.finished < s.tiles; r.iteration++ {
		if s.chosen.Shared && r.step == 0 && r.iteration < s.tiles && slices.ContainsFunc(group, behind) {
			return moved
		}
		for ; r.step < len(r.Steps); r.step++ {
			step := &r.Steps[r.step]
			if tile := r.iteration - int(step.Lag); tile >= 0 && tile < s.tiles && !s.perform(r, step, tile, group) {
				return moved
			}
			moved = true
		}
		r.step = 0
		r.finished = max(0, r.iteration-r.Frames+2)
		moved = true
	}
	return moved
}

func (s *simulation) perform(r *runner, step *sched.Step, tile int, group []int) bool {
	switch step.Action {
	case sched.Copy, sched.Combine:
		return true
	case sched.Post:
		r.phases[tile] = step.Phase
		return true
	case sched.Wait:
		return s.runners[group[step.LocalRank]].phases[tile] >= step.Phase
	default:
	}
	request := [2]int{tile % r.Frames, int(step.Request)}
	if m := r.requests[request]; m != nil && m.arrives > s.now {
		return false
	}
	if step.Action == sched.Await {
		return true
	}
	from, to := r.rank, int(step.Peer)
	if step.Action == sched.Recv {
		from, to = to, from
	}
	ends := [3]int{from, to, s.Route(from, to, int(step.Channel))}
	if s.byEnds[ends] == nil {
		s.byEnds[ends] = &connection{links: s.path(from, to, ends[2])}
		s.connections = append(s.connections, s.byEnds[ends])
	}
	c := s.byEnds[ends]
	posted := &c.sent
	if step.Action == sched.Recv {
		posted = &c.received
	}
	if *posted == len(c.queue) {
		bytes := s.chosen.StepBytes(step, min(s.chosen.Tile, s.segment()-tile*s.chosen.Tile))
		c.queue = append(c.queue, &message{float64(bytes), math.Inf(1)})
	}
	r.requests[request] = c.queue[*posted]
	*posted++
	return true
}

// flow moves bytes until a message ends or arrives, and reports whether there was any.
func (s *simulation) flow() bool {
	active := slices.DeleteFunc(slices.Clone(s.connections), func(c *connection) bool { return c.done == min(c.sent, c.received) })
	s.share(slices.Clone(active))
	next := math.Inf(1)
	for _, c := range active {
		next = min(next, s.now+c.queue[c.done].left/c.mbs)
	}
	s.arriving = slices.DeleteFunc(s.arriving, func(m *message) bool { return m.arrives <= s.now })
	if len(s.arriving) > 0 {
		next = min(next, s.arriving[0].arrives)
	} else if len(active) == 0 {
		return false
	}
	for _, c := range active {
		m := c.queue[c.done]
		m.left -= (next - s.now) * c.mbs
		if m.left < 0.5 {
			m.arrives = next + simulatedHop
			s.arriving = append(s.arriving, m)
			c.done++
		}
	}
	s.now = next
	return true
}

// share gives the connections their rates, those of the most contended link first.
func (s *simulation) share(active []*connection) {
	used := map[string]float64{}
	for len(active) > 0 {
		users := map[string]float64{}
		for _, c := range active {
			for _, link := range c.links {
				users[link]++
			}
		}
		fair := func(link string) float64 { return (s.mbs[link[1:]] - used[link]) / users[link] }
		least := 1e6 // inside a host
		for link := range users {
			least = min(least, fair(link))
		}
		var rest []*connection
		for _, c := range active {
			if len(users) > 0 && !slices.ContainsFunc(c.links, func(link string) bool { return fair(link) < least+1e-6 }) {
				rest = append(rest, c)
				c.mbs = 0
			} else {
				c.mbs = least
			}
		}
		for _, c := range active {
			for _, link := range c.links {
				used[link] += c.mbs
			}
		}
		active = rest
	}
}

// Hosts claim 10 Gb/s, as shaped links do, unless the fabric has a measurement.
func TestSchedulesKeepTheBottleneckBusy(t *testing.T) {
	const mbs, fast = 125, 500
	measured := func(o Options) Options {
		for id, h := range o.Fabric.Hosts {
			o.Fabric.Hosts[id] = FabricHost{h.Location, Rate{MBs: fast}}
		}
		o.Fabric.Hosts[2] = FabricHost{o.Fabric.Hosts[2].Location, Rate{MBs: mbs}}
		return o
	}
	for _, job := range []struct {
		bottleneck string
		ranks      []RankInfo
		Options
	}{
		{"hosts", uniform(2, 4), Options{}},
		{"hosts", uniform(4, 2), Options{}},
		{"hosts", uniform(6, 1), Options{}},
		{"hosts", uniform(16, 1), Options{}},
		{"hosts", uniform(3, 8), Options{}},
		{"hosts", cluster(4, 1, 2, 3), Options{}},
		{"hosts", uniform(8, 1), racks("a", "b")},
		{"racks", uniform(4, 2), racks("a", "b")},
		{"racks", uniform(8, 1), racks("a", "b")},
		{"racks", cluster(2, 1, 3, 2, 1), racks("a", "b")},
		{"racks", uniform(6, 2), racks("a", "b", "c")},
		{"racks", uniform(8, 1), racks("a", "b", "c", "d")},
		{"slow", uniform(4, 1), measured(racks(""))},
		{"slow", uniform(4, 2), measured(racks(""))},
		{"slow", uniform(7, 1), measured(racks(""))},
	} {
		p := New(with(job.ranks, network(1250)), job.Options)
		var report string
		for _, collective := range fiveCollectives {
			s := &simulation{call: call{p, collective, 0, 16 << 20}, mbs: map[string]float64{}}
			link, sets := s.hostLink, s.sets(s.hostLink)
			if job.bottleneck == "racks" {
				link = func(rank, _, _ int) string { return p.Location(rank) }
				sets = s.sets(link)
			}
			for rank, r := range p.ranks {
				s.mbs[s.hostLink(rank, 0, 0)] = fast
				if job.bottleneck != "slow" || r.Host == 2 {
					s.mbs[link(rank, 0, 0)] = mbs
				}
			}
			if job.bottleneck == "slow" {
				sets = []int{sets[2], len(p.ranks) - sets[2]}
			}
			s.path = func(from, to, _ int) (links []string) {
				for _, name := range []func(_, _, _ int) string{s.hostLink, link} {
					if a, b := name(from, 0, 0), name(to, 0, 0); a != b && !slices.Contains(links, ">"+a) {
						links = append(links, ">"+a, "<"+b)
					}
				}
				return links
			}
			busy := s.least(sets) / (mbs * 1e6) / s.seconds()
			report += fmt.Sprintf(" %s %.3f", s.chosen.Algo, busy)
			// Of the 10% that a call may lose, TCP's headers take 4.
			if busy < 0.94 || busy > 1 {
				t.Errorf("%s, hosts of %v: %v by %s keeps it %.1f%% busy", job.bottleneck, s.sets(s.hostLink), collective, s.chosen.Algo, 100*busy)
			}
		}
		t.Log(job.bottleneck, p.Hosts(), len(p.ranks), report)
	}
}
