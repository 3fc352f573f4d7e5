// Package view shows a plan as text, JSON or SVG, for `weft plan` and for a running job.
package view

import (
	"encoding/hex"
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// Plan is what a job runs. Its JSON is documented in docs/planning.md.
type Plan struct {
	Digest string  `json:"digest"`
	Shares []int   `json:"shares"` // by channel
	Layout []Host  `json:"layout"` // in ring order
	Levels []Level `json:"levels"` // widest first
	Calls  []Call  `json:"calls"`

	ranks int
}

// Host is one host's part in the plan.
type Host struct {
	Name      string    `json:"name"`
	Location  string    `json:"location,omitempty"`
	Transport string    `json:"transport,omitempty"`
	GBs       float64   `json:"gbs,omitempty"`
	Ranks     []int     `json:"ranks"`  // in ring order
	Places    []string  `json:"places"` // of those
	Channels  []Channel `json:"channels,omitempty"`
}

// Level is a way in which the network parts the hosts, such as into racks.
type Level struct {
	Groups int `json:"groups"`

	// The worst link out of a group, where it was measured.
	GBs       float64 `json:"gbs,omitempty"`
	LatencyUS float64 `json:"latency_us,omitempty"`
}

// Channel is where a channel enters and leaves a host.
type Channel struct {
	Owner int      `json:"owner"`
	Ports []string `json:"ports"`
}

// Call is how one collective runs at one size.
type Call struct {
	Collective string `json:"collective"`
	Bytes      int    `json:"bytes"` // of the larger buffer
	Estimate
	Why    string      `json:"why"`
	Others []Estimate  `json:"others,omitempty"`
	Ports  []PortBytes `json:"ports,omitempty"`
}

// Estimate is an algorithm's predicted time.
type Estimate struct {
	Algorithm string  `json:"algorithm"`
	TimeUS    float64 `json:"time_us"`
}

// PortBytes is what one call moves through one port.
type PortBytes struct {
	Host     string `json:"host"`
	Port     string `json:"port"`
	Sent     int64  `json:"sent"`
	Received int64  `json:"received"`
}

const (
	// trafficBytes is the one size of the default sweep whose traffic is counted.
	trafficBytes = 16 << 20

	// Traffic is counted for the first hosts, from the schedule of each of their ranks.
	// A schedule may have a step for every rank of the job, so steps bound the work, to
	// about a second. The first host may take a few.
	trafficHosts   = 64
	trafficSteps   = 1 << 15
	firstHostSteps = 1 << 17
)

// New describes p. hostName names a rank's host. Without sizes it shows a sweep.
func New(p *plan.Planner, hostName func(rank int) string, sizes []int) *Plan {
	v := &Plan{Digest: hex.EncodeToString(p.Sum()), Shares: []int{}, Levels: []Level{}, ranks: p.Layout.Size()}
	if p.Hosts() > 1 {
		v.Shares = p.Layout.Topology.Shares
	}
	for _, link := range p.Layout.Topology.Levels {
		v.Levels = append(v.Levels, Level{GBs: float64(link.MBs) / 1000, LatencyUS: float64(link.HopNs) / 1000})
	}
	for index, h := range p.Layout.Topology.Hosts {
		first := h.Ranks[0]
		host := Host{Name: hostName(first), Location: p.Location(first), Ranks: h.Ranks}
		for _, rank := range h.Ranks {
			host.Places = append(host.Places, p.Place(rank))
		}
		for level, group := range h.Location {
			v.Levels[level].Groups = max(v.Levels[level].Groups, group+1)
		}
		if p.Hosts() > 1 {
			host.Transport = p.Transport(first)
			host.GBs = float64(h.MBs()) / 1000
		}
		for channel := range v.Shares {
			owner, ports := p.Owner(index, channel)
			names := make([]string, len(ports))
			for i, port := range ports {
				names[i] = port.String()
			}
			host.Channels = append(host.Channels, Channel{owner, names})
		}
		v.Layout = append(v.Layout, host)
	}

	sweep := sizes == nil
	for bytes := 1 << 3; sweep && bytes <= 1<<30; bytes <<= 3 {
		sizes = append(sizes, bytes)
	}
	for c := range sched.Barrier {
		for _, bytes := range sizes {
			call := v.choose(p, c, bytes)
			if p.Hosts() > 1 && (!sweep || bytes == trafficBytes) {
				call.Ports = v.traffic(p, c, bytes)
			}
			v.Calls = append(v.Calls, call)
		}
	}
	v.Calls = append(v.Calls, v.choose(p, sched.Barrier, 0))
	return v
}

// segment is the size that the planner takes for a call whose larger buffer has so many bytes.
func (v *Plan) segment(c sched.Collective, bytes int) int {
	dst, src := c.Segments(v.ranks)
	return max(1, bytes/max(dst, src))
}

func (v *Plan) choose(p *plan.Planner, c sched.Collective, bytes int) Call {
	estimates := p.Estimates(c, v.segment(c, bytes))
	var all []Estimate
	for _, e := range estimates {
		all = append(all, Estimate{e.Algo, float64(e.Time) / float64(time.Microsecond)})
	}
	best := estimates[0]
	why := "bound by bandwidth"
	for _, floor := range p.Estimates(c, 1) {
		if floor.Algo == best.Algo && best.Time <= 2*floor.Time {
			why = "bound by latency"
		}
	}
	switch {
	case best.Algo == p.Algo():
		why += "; WEFT_ALGO asks for it"
	case len(all) == 1:
		why += "; nothing else fits this job"
	default:
		why += fmt.Sprintf("; next is %s at %s", all[1].Algorithm, microseconds(all[1].TimeUS))
	}
	return Call{Collective: c.String(), Bytes: bytes, Estimate: all[0], Why: why, Others: all[1:]}
}

func (v *Plan) traffic(p *plan.Planner, c sched.Collective, bytes int) (ports []PortBytes) {
	steps := 0
	for index, host := range v.Layout[:min(len(v.Layout), trafficHosts)] {
		steps += len(host.Ranks) * v.ranks
		if steps > firstHostSteps || index > 0 && steps > trafficSteps {
			break
		}
		for _, b := range p.Traffic(index, c, 0, v.segment(c, bytes)) {
			ports = append(ports, PortBytes{host.Name, b.Port, b.Sent, b.Received})
		}
	}
	return ports
}

// Of returns the calls of one collective, by size.
func (v *Plan) Of(c sched.Collective) (calls []Call) {
	for _, call := range v.Calls {
		if call.Collective == c.String() {
			calls = append(calls, call)
		}
	}
	return calls
}
