package planview

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan"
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

type jsonEstimate struct {
	Algorithm string  `json:"algorithm"`
	TimeUS    float64 `json:"time_us"`
}

type jsonChoice struct {
	Bytes int `json:"bytes"`
	jsonEstimate
	Why    string         `json:"why"`
	Others []jsonEstimate `json:"others,omitempty"`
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
	w.list("allreduce", len(r.choices), func(i int) any { return r.choices[i].json() })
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

func (c choice) json() jsonChoice {
	convert := func(e plan.Estimate) jsonEstimate {
		return jsonEstimate{e.Algo, float64(e.Time) / float64(time.Microsecond)}
	}
	out := jsonChoice{Bytes: c.bytes, jsonEstimate: convert(c.estimates[0]), Why: c.why}
	for _, e := range c.estimates[1:] {
		out.Others = append(out.Others, convert(e))
	}
	return out
}
