package doctor

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/weftccl/weft/internal/tools/devices"
)

// rounds is how many others each host is measured against. With two or more, a
// slow host shows in all its pairs and a healthy one does not.
const rounds = 3

// port is one host's end of a rail.
type port struct {
	Transport string
	Name      string // as its transport's filter takes it
	Addr      netip.Addr
	GBs       float64
}

// portsOf lists the devices to measure. A plugin's cannot be picked one by one,
// so they count as one.
func portsOf(list devices.List) []port {
	var ports []port
	for _, d := range list {
		if !d.Used {
			continue
		}
		p := port{Transport: d.Transport, Name: d.Label(), GBs: cmp.Or(d.PathGBs, d.GBs)}
		if text, ok := cmp.Or(d.Details["address"], d.Details["gid"]).(string); ok && d.Details["link_layer"] != "InfiniBand" {
			addr, _ := netip.ParseAddr(text)
			p.Addr = addr.Unmap()
		}
		if d.Transport == "ib" || d.Transport == "socket" || len(ports) == 0 || ports[len(ports)-1].Transport != d.Transport {
			ports = append(ports, p)
		}
	}
	return ports
}

// affinity says how likely two ports are to be on one network: by the leading
// bytes that their addresses share, short of the host's own, and then by name.
func affinity(a, b port) int {
	score := 0
	if x, y := a.Addr.AsSlice(), b.Addr.AsSlice(); len(x) == len(y) {
		for i := 0; i < min(len(x)-1, 8) && x[i] == y[i]; i++ {
			score += 2
		}
	}
	if a.Name == b.Name {
		score++
	}
	return score
}

// rail is a network, with each host's port on it.
type rail struct {
	name  string // unique
	first port
	ports map[int]port // by index of host
}

// findRails lines up the hosts' ports, whose names need not agree.
func findRails(hosts []host) []*rail {
	var rails []*rail
	for h := range hosts {
		left := slices.Clone(hosts[h].Ports)
		for len(left) > 0 {
			var best *rail
			chosen, score := 0, -1
			for i, p := range left {
				for _, r := range rails {
					if _, taken := r.ports[h]; !taken && r.first.Transport == p.Transport && affinity(r.first, p) > score {
						best, chosen = r, i
						score = affinity(r.first, p)
					}
				}
			}
			if best == nil {
				best = &rail{name: left[0].Transport + " " + left[0].Name, first: left[0], ports: map[int]port{}}
				if slices.ContainsFunc(rails, func(r *rail) bool { return r.name == best.name }) {
					best.name += " of " + hosts[h].Name
				}
				rails = append(rails, best)
			}
			best.ports[h] = left[chosen]
			left = slices.Delete(left, chosen, chosen+1)
		}
	}
	return rails
}

// pairings returns the first rounds of a round-robin tournament of n players.
func pairings(n int) [][][2]int {
	circle := n - 1 + n%2 // with an even n, the last player stands in the middle
	var schedule [][][2]int
	for round := range min(circle, rounds) {
		var pairs [][2]int
		for a := range circle {
			b := (2*round - a + circle) % circle
			if a == b {
				b = circle
			}
			if a < b && b < n {
				pairs = append(pairs, [2]int{a, b})
			}
		}
		if pairs != nil {
			schedule = append(schedule, pairs)
		}
	}
	return schedule
}

// trial is one pair of hosts on one rail.
type trial struct {
	Rail  string
	Hosts [2]string
	Ranks [2]int
	Ports [2]port
}

// schedule gives the trials of each step. A host is in at most one of a step,
// and one rail is measured at a time.
func schedule(hosts []host, rails []*rail) [][]trial {
	var steps [][]trial
	for _, r := range rails {
		var members []int
		for h := range hosts {
			if _, ok := r.ports[h]; ok {
				members = append(members, h)
			}
		}
		for _, pairs := range pairings(len(members)) {
			step := make([]trial, len(pairs))
			for i, pair := range pairs {
				step[i].Rail = r.name
				for end, member := range pair {
					h := members[member]
					step[i].Hosts[end] = hosts[h].Name
					step[i].Ranks[end] = hosts[h].Rank
					step[i].Ports[end] = r.ports[h]
				}
			}
			steps = append(steps, step)
		}
	}
	return steps
}
