package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/weftccl/weft/internal/tools/plot"
)

// results is what --json writes.
type results struct {
	Setup  string   `json:"setup"`
	Tables []*table `json:"tables"`
}

func (r results) write(path string) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o666)
}

// readResults prints and joins earlier results: all, or those taken at one distance.
func readResults(paths []string, at distance, w io.Writer) (all results, err error) {
	for _, path := range paths {
		var one results
		text, err := os.ReadFile(path)
		if err != nil {
			return all, err
		}
		if err := json.Unmarshal(text, &one); err != nil {
			return all, fmt.Errorf("%s: %w", path, err)
		}
		if len(one.Tables) == 0 || slices.ContainsFunc(one.Tables, func(t *table) bool { return t == nil || slices.Contains(t.Cells, nil) }) {
			return all, fmt.Errorf("%s was not written by --json", path)
		}
		fmt.Fprintf(w, "%s\n\n", one.Setup)
		for _, t := range one.Tables {
			if at != unknown {
				t.keepAt(at)
			}
			t.print(w)
		}
		all = results{one.Setup, append(all.Tables, one.Tables...)}
	}
	return all, nil
}

func (t *table) title() string {
	what := "collectives"
	if len(t.Collectives) == 1 {
		what = t.Collectives[0]
	}
	if t.Type != types[0] {
		what += " of " + t.Type
	}
	if t.Rewrite {
		what += ", inputs rewritten"
	}
	if t.Protected {
		what += ", weft encrypted"
	}
	if t.at != unknown {
		what += ", cores " + string(t.at)
	}
	return fmt.Sprintf("%s, %s, %d ranks, against %s", what, t.Transport, t.Ranks, t.Against)
}

func (t *table) print(w io.Writer) {
	const sizesPerTable = 9
	fmt.Fprintf(w, "### %s (rounds: %d)\n\n", t.title(), t.Rounds)
	if len(t.Collectives) == 1 {
		for cells := range slices.Chunk(t.Cells, sizesPerTable) {
			printMarkdown(w, t.detail(cells))
		}
	} else {
		printMarkdown(w, t.overview())
	}
	for _, failure := range t.Failures {
		fmt.Fprintf(w, "- %s\n\n", failure)
	}
}

// detail has a column for each size of one collective.
func (t *table) detail(cells []*cell) [][]string {
	row := func(name string, text func(*cell) string) []string {
		fields := []string{name}
		for _, c := range cells {
			fields = append(fields, text(c))
		}
		return fields
	}
	rows := [][]string{
		row("µs a call", func(c *cell) string { return c.Size.String() }),
		row("weft", func(c *cell) string { return number(median(c.Weft)) }),
		row(checksummed, func(c *cell) string { return number(median(c.Checksummed)) }),
	}
	for _, family := range t.families() {
		rows = append(rows, row(family, func(c *cell) string { return number(c.fastest(family)) }))
	}
	rows = append(rows,
		row(limitNames[t.Transport], func(c *cell) string { return number(least(c.Limit)) }),
		row("best", func(c *cell) string { name, _ := c.best(); return name }),
		row("ratio", func(c *cell) string { return ratioText(c.ratio()) }),
		row("ratio, checksummed", (*cell).checksummedRatio),
	)
	if t.Transport == "socket" {
		for _, name := range append([]string{"weft", checksummed}, t.families()...) {
			rows = append(rows, row("CPU s/GB: "+name, func(c *cell) string { return c.cpuPerGB(name) }))
		}
	}
	return slices.DeleteFunc(rows, func(fields []string) bool { return strings.Join(fields[1:], "") == "" })
}

func (c *cell) checksummedRatio() string {
	if c.Checksummed == nil {
		return ""
	}
	return ratioText((&cell{Weft: c.Checksummed, Rivals: c.Rivals}).ratio())
}

// cpuPerGB is a rank's processor seconds for each GB of a long call, under weft or a family's best setting.
func (c *cell) cpuPerGB(name string) string {
	if c.Size < mib {
		return ""
	}
	return number(median(c.CPU[cmp.Or(c.bestOf(name), name)]) * 1000 / float64(c.Size))
}

// families names the rivals without their settings: "openmpi4" for "openmpi4 ring".
func (t *table) families() (names []string) {
	for _, c := range t.Cells {
		for name := range c.Rivals {
			names = append(names, familyOf(name))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func familyOf(rival string) string {
	family, _, _ := strings.Cut(rival, " ")
	return family
}

// fastest is the time of a family's best setting.
func (c *cell) fastest(family string) float64 { return median(c.Rivals[c.bestOf(family)]) }

func (c *cell) bestOf(family string) string {
	among := cell{Weft: c.Weft, Rivals: map[string][]float64{}}
	for name, times := range c.Rivals {
		if familyOf(name) == family {
			among.Rivals[name] = times
		}
	}
	name, _ := among.best()
	return name
}

// overview has a row for each collective.
func (t *table) overview() [][]string {
	head := []string{"ratio (rival / weft, µs)"}
	for _, size := range t.Sizes {
		head = append(head, size.String())
	}
	rows := [][]string{append(head, "mean")}
	for _, name := range t.Collectives {
		fields := make([]string, len(t.Sizes))
		cells := t.row(name)
		for i, c := range cells[:min(len(cells), len(fields))] {
			rival, ratio := c.best()
			fields[i] = fmt.Sprintf("%s (%s / %s)", ratioText(ratio), number(median(c.Rivals[rival])), number(median(c.Weft)))
		}
		rows = append(rows, slices.Concat([]string{name}, fields, []string{ratioText(meanRatio(cells))}))
	}
	return rows
}

func (r results) summary() string {
	var ratios []float64
	for _, t := range r.Tables {
		for _, c := range t.Cells {
			ratios = append(ratios, c.ratio())
		}
	}
	return fmt.Sprintf("Over %d cells, the median ratio is %s and the lowest %s.", len(ratios), ratioText(median(ratios)), ratioText(least(ratios)))
}

func ratioText(ratio float64) string {
	if ratio == 0 {
		return "none"
	}
	return fmt.Sprintf("%.2f", ratio)
}

func number(value float64) string {
	if value == 0 {
		return ""
	}
	return plot.Number(value)
}

// printMarkdown pads the columns, so that the table reads in a terminal too.
func printMarkdown(w io.Writer, rows [][]string) {
	columns := tabwriter.NewWriter(w, 0, 0, 0, ' ', 0)
	for _, row := range slices.Insert(rows, 1, slices.Repeat([]string{"--:"}, len(rows[0]))) {
		fmt.Fprintf(columns, "| %s\t |\n", strings.Join(row, "\t | "))
	}
	_ = columns.Flush() // as with the other prints
	fmt.Fprintln(w)
}

func (r results) writeChart(path string) error {
	var panels []plot.Bars
	most := 0.0
	for _, t := range r.Tables {
		cells := t.row("allreduce")
		if t.Against != againstPeers || t.Type != types[0] || len(cells) == 0 || len(panels) == 2 {
			continue
		}
		medium := map[string]string{"shm": "Shared memory", "socket": "TCP on loopback"}[t.Transport]
		if t.Protected {
			medium = "TCP, with only weft encrypted"
		}
		panel := plot.Bars{Title: fmt.Sprintf("%s, %d ranks", medium, t.Ranks), Label: "best peer's time / weft's"}
		for _, c := range cells {
			rival, ratio := c.best()
			panel.Bars = append(panel.Bars, plot.Bar{Name: c.Size.String(), Notes: []string{duration(median(c.Weft)), "vs " + familyOf(rival)}, Ratio: ratio})
			most = max(most, ratio)
		}
		panels = append(panels, panel)
	}
	if len(panels) == 0 {
		return errors.New("--chart draws allreduce against the peers, which was not measured")
	}
	machine, _, _ := strings.Cut(r.Setup, ". Timed loops")
	chart := plot.Chart{Title: "Float32 allreduce: weft's speed over the best tuned peer", Subtitle: machine}
	for _, panel := range panels {
		panel.Most = most
		chart.Panels = append(chart.Panels, panel)
	}
	return os.WriteFile(path, chart.SVG(), 0o666)
}

func duration(micros float64) string {
	switch {
	case micros < 1:
		return plot.Number(micros*1000) + " ns"
	case micros < 1000:
		return plot.Number(micros) + " µs"
	}
	return plot.Number(micros/1000) + " ms"
}
