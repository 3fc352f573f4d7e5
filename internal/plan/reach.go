package plan

import (
	"math"

	"github.com/weftccl/weft/graph"
)

// outclass is how many times faster than all the nearest ports together a far
// one must be to carry traffic too.
const outclass = 4

// PortReach is how well a rank reaches a port.
type PortReach struct {
	GBs  float64 // of the path, leaving out the port's own speed
	Near bool
}

// Reach rates ports for a rank that runs at any of the given nodes. The near ones
// have the best class of path, or the best among the widest paths. Any that
// nothing places is near too.
func Reach(g *graph.Graph, ports []Port, nodes []int) []PortReach {
	reach := make([]PortReach, len(ports))
	at := portNodes(g, ports)
	for i, p := range ports {
		if !p.Placed || at[i] < 0 {
			at[i] = -1
			reach[i] = PortReach{math.Inf(1), true}
		}
	}
	for _, from := range nodes {
		ways := approaches(g, from, at)
		widest, bestClass := approach{class: graph.DIS}, graph.DIS
		for i, node := range at {
			if node < 0 {
				continue
			}
			way := ways[i]
			reach[i].GBs = max(reach[i].GBs, way.gbs)
			bestClass = min(bestClass, way.class)
			if way.gbs > widest.gbs || way.gbs == widest.gbs && way.class < widest.class {
				widest = way
			}
		}
		mbs := func(i int) int64 { return int64(min(float64(ports[i].MBs), 1000*ways[i].gbs)) }
		var nearMBs int64
		for i, node := range at {
			if node >= 0 && (ways[i] == widest || ways[i].class == bestClass) {
				reach[i].Near = true
				nearMBs += mbs(i)
			}
		}
		for i := range reach {
			reach[i].Near = reach[i].Near || mbs(i) > outclass*nearMBs
		}
	}
	return reach
}

// approach is the way to a port, leaving out the port's own speed.
type approach struct {
	gbs   float64
	class graph.Class
}

// approaches gives the way to each port, and the zero value for one that is -1.
func approaches(g *graph.Graph, from int, ports []int) []approach {
	var ends []int // each port's NIC, and the port
	for _, port := range ports {
		switch {
		case port < 0:
		case g.Nodes[port].Kind == graph.Net:
			ends = append(ends, g.Links[g.Nodes[port].Up].From, port)
		default:
			ends = append(ends, port, port)
		}
	}
	paths := g.PathsTo(from, ends)
	ways := make([]approach, len(ports))
	for i, port := range ports {
		if port >= 0 {
			ways[i] = approach{paths[0].GBs, paths[1].Class}
			paths = paths[2:]
		}
	}
	return ways
}

// PathGBs is what a port of the given speed can carry to its own NUMA node's memory.
func PathGBs(g *graph.Graph, port int, portGBs float64) float64 {
	return min(portGBs, approaches(g, g.Home(port), []int{port})[0].gbs)
}

// MBs converts from GB/s. A plan counts in whole MB/s, of which a port has at least one.
func MBs(gbs float64) uint32 { return uint32(min(max(math.Round(1000*gbs), 1), math.MaxInt32)) }
