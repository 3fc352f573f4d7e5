package graph

import (
	"cmp"
	"slices"
)

// numberHosts gives each NUMA node its host, counted as NCCL does, in the order in
// which each host_hash first appears. A node without one is on the host before it.
func numberHosts(cpus []*element) []int {
	numbers := make([]int, len(cpus))
	byHash := map[string]int{}
	host := 0
	for i, cpu := range cpus {
		if hash := cpu.get("host_hash"); hash != "" {
			if _, known := byHash[hash]; !known {
				byHash[hash] = len(byHash)
			}
			host = byHash[hash]
		}
		numbers[i] = host
	}
	return numbers
}

// splitHosts gives each host a root, which shares this one's elements.
func (e *element) splitHosts() (roots []*element) {
	for i, host := range numberHosts(e.children) {
		if host == len(roots) {
			roots = append(roots, e.shallowCopy())
		}
		roots[host].add(e.children[i])
	}
	return roots
}

// Hosts returns a graph for each host: g itself, unless it is an NVLink domain.
func (g *Graph) Hosts() []*Graph {
	roots := g.source.splitHosts()
	if len(roots) == 1 {
		return []*Graph{g}
	}
	hosts := make([]*Graph, len(roots))
	for i, root := range roots {
		hosts[i] = build(root)
	}
	return hosts
}

// fullestHost stands for all the hosts where a file must describe one. A dump leaves
// out a host's idle GPUs and broken links.
func (g *Graph) fullestHost() *element {
	return slices.MaxFunc(g.source.splitHosts(), func(a, b *element) int { return cmp.Compare(a.size(), b.size()) })
}

func (b *builder) flagGPUsOutsideTheDomain() {
	for _, gpu := range b.Of(GPU) {
		if !slices.ContainsFunc(b.adjacent[gpu], func(l int) bool { return b.Links[l].To == b.nvswitch }) {
			b.warnf(gpu, "no NVLink joins it to the file's other hosts; check it with `nvidia-smi nvlink --status`")
		}
	}
}
