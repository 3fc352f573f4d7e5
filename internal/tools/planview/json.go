package planview

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/internal/tools/topoview"
)

type jsonChannel struct {
	Ranks       []int   `json:"ranks"`
	GBs         float64 `json:"gbs"`
	Class       string  `json:"class"`
	In          string  `json:"in,omitempty"` // the ports on host 0
	Out         string  `json:"out,omitempty"`
	RailChanges int     `json:"rail_changes"`
}

// jsonWriter writes an object a piece at a time, since a large job has millions of
// numbers. It keeps any error.
type jsonWriter struct {
	*bufio.Writer
	err error
}

func (w *jsonWriter) put(before string, value any) {
	if data, err := json.Marshal(value); err != nil {
		w.err = err
	} else {
		fmt.Fprintf(w, "%s%s", before, data)
	}
}

// list writes a field that holds an array, with a line for each item.
func (w *jsonWriter) list(name string, count int, item func(i int) any) {
	fmt.Fprintf(w, ",\n%q:[", name)
	before := "\n  "
	for i := range count {
		w.put(before, item(i))
		before = ",\n  "
	}
	fmt.Fprint(w, "]")
}

// WriteJSON writes the whole plan: every channel lists every rank.
func (r *Report) WriteJSON(to io.Writer) error {
	w := jsonWriter{Writer: bufio.NewWriter(to)}
	w.put(`{"hosts":`, len(r.hosts))
	w.put(`,"size":`, r.ranks)
	w.put(`,"total_gbs":`, r.rings.GBs())
	w.put(`,"bound_gbs":`, r.rings.BoundGBs)
	w.put(`,"bound_host":`, r.rings.BoundHost)
	w.list("bound_links", len(r.rings.BoundLinks), func(i int) any {
		return topoview.NewJSONLink(r.hosts[r.rings.BoundHost].Graph, r.rings.BoundLinks[i])
	})
	first := r.hosts[0]
	w.list("seats", len(first.Seats), func(i int) any { return first.Graph.Nodes[first.Seats[i]].ID })
	w.list("rings", len(r.rings.Channels), func(i int) any { return r.jsonChannel(r.rings.Channels[i]) })
	w.list("trees", len(r.trees.Channels), func(i int) any { return r.jsonChannel(r.trees.Channels[i]) })
	w.list("host_parents", 2, func(tree int) any {
		parents := make([]int, len(r.hosts))
		for host := range parents {
			parents[host] = sched.DoubleTree(len(parents), host)[tree].Parent
		}
		return parents
	})
	allReduce := r.job.Of(sched.AllReduce)
	w.list("allreduce", len(allReduce), func(i int) any { return allReduce[i] })
	w.put(",\n\"digest\":", r.job.Digest)
	w.put(`,"shares":`, r.job.Shares)
	w.list("layout", len(r.job.Layout), func(i int) any { return r.job.Layout[i] })
	w.put(`,"levels":`, r.job.Levels)
	w.list("calls", len(r.job.Calls), func(i int) any { return r.job.Calls[i] })
	w.list("gpu_paths", len(r.gpuPaths), func(i int) any { return r.gpuPaths[i] })
	w.list("notes", len(r.notes), func(i int) any { return r.notes[i] })
	fmt.Fprintln(w, "}")
	if w.err != nil {
		return w.err
	}
	return w.Flush()
}

func (r *Report) jsonChannel(c graph.Channel) jsonChannel {
	out := jsonChannel{Ranks: c.Ranks(), GBs: c.GBs, Class: worstClass(c.Legs[:r.shownHosts()]).String(), RailChanges: c.RailChanges}
	nodes := r.hosts[0].Graph.Nodes
	if leg := c.Legs[0]; leg.In >= 0 {
		out.In, out.Out = nodes[leg.In].ID, nodes[leg.Out].ID
	}
	return out
}
