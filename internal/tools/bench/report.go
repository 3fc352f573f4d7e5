package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/tools/plot"
)

// Report prints rows as they come.
type Report struct {
	W     io.Writer
	JSON  bool // an array with a row on each line, in place of a table
	rows  []Row
	wrong int64
}

// Add prints a row.
func (r *Report) Add(row Row) error {
	r.rows = append(r.rows, row)
	r.wrong += row.Wrong
	if r.JSON {
		return r.addJSON(row)
	}
	var name, unit, lone string
	if row.Device != "" {
		name = fmt.Sprintf(" %12s %8s  path", "latency", "enqueue")
		unit = fmt.Sprintf(" %20s %8s", "(us)", "(us)")
		lone = fmt.Sprintf(" %12.2f %8.2f  %s", row.Latency, row.Enqueue, row.Path)
	}
	if n := len(r.rows); n == 1 || r.rows[n-2].Collective != row.Collective {
		fmt.Fprintf(r.W, "# %s, %s\n", row.Collective, row.job())
		fmt.Fprintf(r.W, "#%11s %12s %9s %6s %12s %8s %8s %7s%s\n", "size", "count", "type", "op", "time", "algbw", "busbw", "wrong", name)
		fmt.Fprintf(r.W, "#%11s %12s %9s %6s %12s %8s %8s%s\n", "(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", unit)
	}
	digits := 2
	if row.Time < 1 {
		digits = 3
	}
	_, err := fmt.Fprintf(r.W, "%12d %12d %9s %6s %12.*f %8.2f %8.2f %7d%s\n",
		row.Size, row.Count, row.Type, row.Op, digits, row.Time, row.AlgBW, row.BusBW, row.Wrong, lone)
	return err
}

func (r *Report) addJSON(row Row) error {
	text, err := json.Marshal(row)
	if err != nil {
		return err
	}
	lead := ","
	if len(r.rows) == 1 {
		lead = "["
	}
	_, err = fmt.Fprintf(r.W, "%s%s\n", lead, text)
	return err
}

// End closes the output, and fails if any result was wrong.
func (r *Report) End() error {
	if r.JSON && len(r.rows) > 0 {
		if _, err := fmt.Fprintln(r.W, "]"); err != nil {
			return err
		}
	}
	if r.wrong > 0 {
		return fmt.Errorf("%d elements were wrong", r.wrong)
	}
	return nil
}

func (row Row) job() string {
	ranks := human.Count(row.Ranks, "rank")
	if row.Device != "" {
		ranks += " on " + row.Device
	}
	return strings.TrimSuffix(ranks+" over "+row.Transport, " over ")
}

// Plot draws latency and bus bandwidth by size, as SVG.
func (r *Report) Plot() []byte {
	chart := plot.Chart{Title: "weft bench"}
	latency := plot.Lines{Title: "Latency", Label: "µs a call", Log: true}
	bandwidth := plot.Lines{Title: "Bus bandwidth", Label: "GB/s"}
	for _, row := range r.rows {
		chart.Subtitle = row.job()
		name := strings.ReplaceAll(row.Collective+" "+row.Type+" "+row.Op, " none", "")
		i := slices.Index(chart.Legend, name)
		if i < 0 {
			i = len(chart.Legend)
			chart.Legend = append(chart.Legend, name)
			latency.Series = append(latency.Series, nil)
			bandwidth.Series = append(bandwidth.Series, nil)
		}
		latency.Series[i] = append(latency.Series[i], plot.Point{Size: row.Size, Value: row.Time})
		bandwidth.Series[i] = append(bandwidth.Series[i], plot.Point{Size: row.Size, Value: row.BusBW})
	}
	chart.Panels = []plot.Panel{latency, bandwidth}
	return chart.SVG()
}
