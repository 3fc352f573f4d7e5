package graph_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
)

// The checker shares no code with the planner. It follows each channel's paths
// link by link, and sees that they join the right nodes and that no direction of
// any link carries more than its bandwidth.

func alike(g *graph.Graph, hosts int) []graph.Host {
	return slices.Repeat([]graph.Host{{Graph: g, Seats: g.Seats(0)}}, hosts)
}

// checkedPlan plans rings or trees, and checks them.
func checkedPlan(tb testing.TB, hosts []graph.Host, isRing bool, o graph.PlanOptions) *graph.Plan {
	tb.Helper()
	planner := graph.PlanTrees
	if isRing {
		planner = graph.PlanRings
	}
	plan, err := planner(hosts, o)
	if err == nil {
		err = check(hosts, plan, isRing)
	}
	if err != nil {
		tb.Fatalf("%v, on %d hosts, the first with\n%s", err, len(hosts), dump(hosts[0].Graph))
	}
	return plan
}

// planAndCheck checks the rings and the trees, and returns the rings.
func planAndCheck(tb testing.TB, hosts []graph.Host) *graph.Plan {
	tb.Helper()
	checkedPlan(tb, hosts, false, graph.PlanOptions{})
	return checkedPlan(tb, hosts, true, graph.PlanOptions{})
}

// transfers lists the pairs of nodes that a leg must send between.
func transfers(host graph.Host, leg *graph.Leg, hosts int, isRing bool) (pairs []string) {
	add := func(from, to, times int) {
		if from != to {
			pairs = append(pairs, slices.Repeat([]string{fmt.Sprint(from, ">", to)}, times)...)
		}
	}
	first, last := host.Seats[leg.Order[0]], host.Seats[leg.Order[len(leg.Order)-1]]
	for i := 1; i < len(leg.Order); i++ {
		from, to := host.Seats[leg.Order[i-1]], host.Seats[leg.Order[i]]
		add(from, to, 1)
		if !isRing {
			add(to, from, 1)
		}
	}
	switch {
	case isRing && hosts == 1:
		add(last, first, 1)
	case isRing:
		add(leg.In, first, 1)
		add(last, leg.Out, 1)
	case hosts > 1:
		add(leg.In, first, min(2, hosts-1))
		add(first, leg.Out, min(2, hosts-1))
	}
	slices.Sort(pairs)
	return pairs
}

func check(hosts []graph.Host, plan *graph.Plan, isRing bool) error {
	if len(plan.Channels) == 0 || plan.GBs() > plan.BoundGBs {
		return fmt.Errorf("%d channels carry %g GB/s under a bound of %g", len(plan.Channels), plan.GBs(), plan.BoundGBs)
	}
	type direction struct {
		host, wire int
		forward    bool
	}
	load := map[direction]float64{}
	size := 0
	for _, host := range hosts {
		size += len(host.Seats)
	}
	for _, c := range plan.Channels {
		ranks := slices.Compact(slices.Sorted(slices.Values(c.Ranks())))
		if c.GBs <= 0 || len(c.Ranks()) != size || len(ranks) != size || ranks[size-1] != size-1 {
			return fmt.Errorf("channel %v of %g GB/s does not visit each of %d ranks once", c.Ranks(), c.GBs, size)
		}
		for h, leg := range c.Legs {
			g := hosts[h].Graph
			var joined []string
			for _, path := range leg.Paths {
				at := path.From
				for _, l := range path.Links {
					link := g.Links[l]
					if at != link.From && at != link.To {
						return fmt.Errorf("path %+v has a gap", path)
					}
					load[direction{h, link.Wire, at == link.From}] += c.GBs
					at = link.From + link.To - at
				}
				joined = append(joined, fmt.Sprint(path.From, ">", at))
			}
			if want := transfers(hosts[h], leg, len(hosts), isRing); !slices.Equal(slices.Sorted(slices.Values(joined)), want) {
				return fmt.Errorf("the paths join %v, want %v", joined, want)
			}
		}
	}
	for d, gbs := range load {
		g, capacity := hosts[d.host].Graph, 0.0
		for _, link := range g.Links {
			if link.Wire == d.wire {
				capacity = max(capacity, link.GBs)
			}
		}
		if link := g.Links[d.wire]; !link.Internal && gbs > capacity+1e-9 {
			return fmt.Errorf("%s to %s is over capacity: %g GB/s on %g", g.Nodes[link.From].ID, g.Nodes[link.To].ID, gbs, capacity)
		}
	}
	return nil
}

func TestCheckerFindsFaults(t *testing.T) {
	hosts := alike(parse(t, sample(t)), 2)
	for want, spoil := range map[string]func(*graph.Channel){
		"over capacity": func(c *graph.Channel) { c.GBs *= 1.3 },
		"once":          func(c *graph.Channel) { c.Legs[0].Order[0] = c.Legs[0].Order[1] },
		"paths join":    func(c *graph.Channel) { slices.Reverse(c.Legs[0].Order) },
		"gap":           func(c *graph.Channel) { slices.Reverse(c.Legs[0].Paths[0].Links) },
	} {
		plan := planAndCheck(t, hosts)
		plan.BoundGBs *= 2
		spoil(&plan.Channels[0])
		if err := check(hosts, plan, true); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
