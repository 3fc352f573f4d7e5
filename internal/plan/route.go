package plan

import (
	"fmt"
	"slices"

	"github.com/weftccl/weft/internal/sched"
)

// Route returns the channel whose connection carries a channel's messages between two
// ranks. That is sched.NoChannel, for the pair's common one, if it has the same ports.
func (p *Planner) Route(rank, peer, channel int) int {
	if channel == sched.NoChannel || p.SameHost(rank, peer) ||
		p.rails(rank, peer, channel) == p.rails(rank, peer, sched.NoChannel) &&
			p.rails(peer, rank, channel) == p.rails(peer, rank, sched.NoChannel) {
		return sched.NoChannel
	}
	return channel % len(p.channels)
}

// Ports lists the ports by which rank talks to peer, on a channel or on sched.NoChannel.
func (p *Planner) Ports(rank, peer, channel int) []Port {
	if p.SameHost(rank, peer) {
		return nil
	}
	return p.access[rank].on(p.rails(rank, peer, channel))
}

func (p *Planner) rails(rank, peer, channel int) rails {
	own := p.access[rank]
	if channel != sched.NoChannel {
		return own.onChannel(p.channels[channel%len(p.channels)])
	}
	// A port that the peer has no match for may share a partner with another.
	return commonRails(p.access[min(rank, peer)], p.access[max(rank, peer)]) | own.near&^p.access[peer].has
}

// Channels counts the job's channels.
func (p *Planner) Channels() int { return len(p.channels) }

// Owner returns the rank that carries a channel for a host, and the ports that it uses.
// Hosts are numbered as in Layout.Topology.
func (p *Planner) Owner(host, channel int) (rank int, ports []Port) {
	h := &p.Layout.Topology.Hosts[host]
	rank = h.Ranks[h.Owners[channel].Local]
	return rank, p.access[rank].on(p.access[rank].onChannel(p.channels[channel]))
}

// Place names the GPU or NUMA node where rank is pinned or taken to run, if that is known.
func (p *Planner) Place(rank int) string {
	r := &p.ranks[rank]
	if r.Hardware == nil || r.Hardware.node(r) < 0 {
		return ""
	}
	index := r.Hardware.Graph.Nodes[r.Hardware.node(r)].Index
	if r.AtGPU {
		return fmt.Sprint("GPU ", index)
	}
	return fmt.Sprint("NUMA ", index)
}

// Location returns that of rank's host.
func (p *Planner) Location(rank int) string { return p.fabric.Hosts[p.ranks[rank].Host].Location }

// Transport names the one by which rank is expected to reach other hosts.
func (p *Planner) Transport(rank int) string {
	if h := p.ranks[rank].Hardware; h != nil {
		return h.Transport
	}
	return ""
}

// PortBytes is what passes through one port of a host.
type PortBytes struct {
	Port           string
	Sent, Received int64
}

// Traffic predicts the bytes on each port of a host when c runs on segments of the given
// size. A message on several ports is striped in proportion to their speeds.
func (p *Planner) Traffic(host int, c sched.Collective, root, bytes int) []PortBytes {
	ranks := p.Layout.Topology.Hosts[host].Ranks
	var all []PortBytes
	index := map[string]int{}
	for _, rank := range slices.Sorted(slices.Values(ranks)) {
		for _, port := range p.access[rank].ports {
			if _, known := index[port.String()]; !known {
				index[port.String()] = len(all)
				all = append(all, PortBytes{Port: port.String()})
			}
		}
	}
	chosen := p.Choose(c, SizeClass(bytes))
	fullTiles := max(0, bytes-1) / chosen.Tile
	for _, rank := range ranks {
		for _, s := range p.Build(chosen, rank, root, false).Steps {
			if s.Action != sched.Send && s.Action != sched.Recv {
				continue
			}
			moved := fullTiles*chosen.StepBytes(&s, chosen.Tile) + chosen.StepBytes(&s, bytes-fullTiles*chosen.Tile)
			ports := p.Ports(rank, int(s.Peer), int(s.Channel))
			total := totalMBs(ports)
			for _, port := range ports {
				counter := &all[index[port.String()]].Sent
				if s.Action == sched.Recv {
					counter = &all[index[port.String()]].Received
				}
				*counter += int64(float64(moved) * float64(port.MBs) / float64(total))
			}
		}
	}
	return all
}
