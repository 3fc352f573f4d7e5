package plan

import (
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
	return channel
}

// Ports lists the ports by which rank talks to peer, on a channel or on sched.NoChannel.
func (p *Planner) Ports(rank, peer, channel int) []Port {
	if p.SameHost(rank, peer) {
		return nil
	}
	return p.access[rank].on(p.rails(rank, peer, channel))
}

func (p *Planner) rails(rank, peer, channel int) rails {
	if channel == sched.NoChannel {
		return p.access[rank].towards(p.access[peer])
	}
	return p.access[rank].onChannel(p.channels[channel])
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

// Location returns that of rank's host.
func (p *Planner) Location(rank int) string { return p.fabric.Hosts[p.ranks[rank].Host].Location }

// Transport names the one by which rank is expected to reach other hosts.
func (p *Planner) Transport(rank int) string {
	if h := p.ranks[rank].Hardware; h != nil {
		return h.Transport
	}
	return ""
}

// PortBytes is what a host sends by one port.
type PortBytes struct {
	Port  string
	Bytes int64
}

// Traffic predicts what a host sends by each of its ports when c runs on segments of the
// given size. A message on several ports is striped in proportion to their speeds.
func (p *Planner) Traffic(host int, c sched.Collective, root, bytes int) []PortBytes {
	var sent []PortBytes
	add := func(port Port, bytes int64) {
		i := slices.IndexFunc(sent, func(b PortBytes) bool { return b.Port == port.String() })
		if i < 0 {
			i = len(sent)
			sent = append(sent, PortBytes{Port: port.String()})
		}
		sent[i].Bytes += bytes
	}
	ranks := p.Layout.Topology.Hosts[host].Ranks
	for _, rank := range slices.Sorted(slices.Values(ranks)) {
		for _, port := range p.access[rank].ports {
			add(port, 0)
		}
	}
	chosen := p.Choose(c, SizeClass(bytes))
	for _, rank := range ranks {
		for _, flow := range p.Layout.Flows(chosen, rank, root, bytes) {
			ports := p.Ports(rank, flow.To, flow.Channel)
			var total float64
			for _, port := range ports {
				total += float64(port.MBs)
			}
			for _, port := range ports {
				add(port, int64(float64(flow.Bytes)*float64(port.MBs)/total))
			}
		}
	}
	return sent
}
