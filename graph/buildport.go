package graph

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// implausibleMbps is twice the fastest port that has been announced.
const implausibleMbps = 6_400_000

// Files do not say what an interface is, so these go by its name.
var (
	rdmaPrefixes = []string{
		"mlx", "bnxt_re", "rdma", "roce", "ibp", "efa", "ionic", "irdma", "erdma", "hfi", "qedr", "hns", "rxe", "siw", "cxi",
	}
	hostOnlyPrefixes = []string{"veth", "cali", "tunl", "docker", "flannel", "cni", "cilium", "virbr", "kube-", "dummy"}
)

func hasPrefix(name string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(strings.ToLower(name), p) })
}

func (b *builder) addPort(parent int, net *element) {
	name := net.get("name")
	port := portNumber(net)

	// NCCL lists an interface without a PCI device under every rank's CPU.
	key := fmt.Sprint(b.host, "/", b.Nodes[parent].BusID, "/", name, "/", port)
	if name != "" && b.ports[key] {
		return
	}
	b.ports[key] = true

	rdma := net.number("rdma", -1) == 1
	if net.get("rdma") == "" {
		rdma = port > 0 || net.number("gdr", 0) > 0 || hasPrefix(name, rdmaPrefixes)
	}
	id := "net:" + name
	if net.number("rdma_port", 0) > 1 {
		id += ":" + net.get("rdma_port")
	}
	node := b.addNode(net, Node{ID: id, Kind: Net, Name: name, Index: net.number("dev", -1), RDMA: rdma, Port: b.ownPort(parent, net)})

	mbps := portMbps(net)
	switch {
	case mbps == 0:
		b.infof(node, "%s, assumed %d Gbit/s", unknown("port speed", net.get("speed")), defaultPortMbps/1000)
	case mbps > implausibleMbps:
		b.warnf(node, "a speed of %d Mbit/s is implausible; only its path limits it", mbps)
	}
	wire := ""
	if guid := net.get("guid"); guid != "" {
		wire = fmt.Sprint("guid ", b.host, "/", guid, "/", net.number("port", 0))
	}
	b.Nodes[node].Up = b.addLink(Link{
		From: parent, To: node, Kind: LinkNet, GBs: float64(cmp.Or(mbps, defaultPortMbps)) / 8000, Assumed: mbps == 0,
	}, wire)
}

func portNumber(net *element) int { return net.number("rdma_port", net.number("port", 0)) }

// ownPort is the number that the port has on its device. NCCL's dumps number on
// through the functions of a card, so port 1 of mlx5_1 follows mlx5_0's as 2.
func (b *builder) ownPort(parent int, net *element) int {
	if own := net.number("rdma_port", -1); own >= 0 {
		return own
	}
	const mostOnACard = 64
	written := max(net.number("port", 0), 0)
	var before, sameName int
	for _, n := range b.Nodes[max(parent, len(b.Nodes)-mostOnACard):] {
		if n.Kind == Net && n.Port > 0 && b.Links[n.Up].From == parent {
			before++
			if n.Name == net.get("name") {
				sameName++
			}
		}
	}
	return min(written, max(written-before, sameName+1))
}

// The tiers of port, best first. A machine uses the best tier that it has.
const (
	firstChoice = iota
	notRDMA
	virtual
	forContainers
	loopback
	noLink
	ruledOut
)

var standbyReasons = [...]string{
	notRDMA:       "RDMA ports come first",
	virtual:       "virtual interface",
	forContainers: "serves this host's containers",
	loopback:      "loopback",
	noLink:        "link is down",
	ruledOut:      "not a network for collectives",
}

func (b *builder) portTier(node int) int {
	n := &b.Nodes[node]
	onPCI := b.Nodes[b.Links[n.Up].From].Kind != CPU
	switch {
	case n.source.number("net", 1) == 0:
		return ruledOut
	case n.source.get("state") == "down":
		return noLink
	case strings.EqualFold(n.Name, "lo"):
		return loopback
	case !onPCI && hasPrefix(n.Name, hostOnlyPrefixes):
		return forContainers
	case n.source.number("virtual", 0) == 1:
		return virtual
	case n.source.number("rdma", 1) == 0:
		return notRDMA
	}
	return firstChoice
}

// choosePorts puts the ports of lower tiers on standby, and numbers those that a file did not.
func (b *builder) choosePorts() {
	ports := b.Of(Net)
	best := len(standbyReasons)
	for _, port := range ports {
		best = min(best, b.portTier(port))
	}
	for _, port := range ports {
		tier := b.portTier(port)
		b.Nodes[port].Down = tier >= noLink
		if tier > best {
			b.Nodes[port].Standby = standbyReasons[tier]
		}
	}
	b.number(Net, func(x, y *Node) int { // those in use by name, then the others as they come
		if x.Standby == "" && y.Standby == "" {
			return compareNames(x.Name, y.Name)
		}
		return min(len(x.Standby), 1) - min(len(y.Standby), 1)
	})
}

// compareNames puts mlx5_2 before mlx5_10.
func compareNames(a, b string) int {
	const digits = "0123456789"
	return cmp.Or(
		cmp.Compare(strings.TrimRight(a, digits), strings.TrimRight(b, digits)),
		cmp.Compare(len(a), len(b)),
		cmp.Compare(a, b))
}
