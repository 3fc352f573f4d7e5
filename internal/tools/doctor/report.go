// Package doctor checks a host for what would make a job fail or run slowly and,
// run as a job, measures the links between hosts and names the outlier.
package doctor

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/weftccl/weft/internal/base/human"
)

// Level says how much a finding matters.
type Level string

// The levels, from the least to the most serious.
const (
	OK      Level = "ok"
	Note    Level = "note"    // it may matter on other hardware, or in larger jobs
	Warning Level = "warning" // a job runs, but more slowly or not as meant
	Problem Level = "problem" // a job fails
)

// Finding is the result of one check. All but OK ones have a remedy.
type Finding struct {
	Check  string   `json:"check"`
	Level  Level    `json:"level"`
	Text   string   `json:"text"`
	Remedy string   `json:"remedy,omitempty"`
	Hosts  []string `json:"hosts,omitempty"` // in a job, where it holds
}

// Report is all that the doctor found.
type Report struct {
	Findings []Finding     `json:"findings"`
	Links    []Measurement `json:"links,omitempty"`
}

func (r *Report) ok(check, format string, args ...any) { r.add(check, OK, "", format, args...) }

func (r *Report) add(check string, level Level, remedy, format string, args ...any) *Finding {
	r.Findings = append(r.Findings, Finding{Check: check, Level: level, Text: fmt.Sprintf(format, args...), Remedy: remedy})
	return &r.Findings[len(r.Findings)-1]
}

// Count returns the number of findings of a level.
func (r *Report) Count(level Level) (n int) {
	for _, f := range r.Findings {
		if f.Level == level {
			n++
		}
	}
	return n
}

// merge adds what is amiss on one host, once for all the hosts that share it.
func (r *Report) merge(host string, findings []Finding) {
	for _, f := range findings {
		if f.Level == OK {
			continue
		}
		at := slices.IndexFunc(r.Findings, func(g Finding) bool { return g.Check == f.Check && g.Text == f.Text })
		if at < 0 {
			at = len(r.Findings)
			r.Findings = append(r.Findings, f)
		}
		if !slices.Contains(r.Findings[at].Hosts, host) {
			r.Findings[at].Hosts = append(r.Findings[at].Hosts, host)
		}
	}
}

// WriteText writes the links, then the findings with their remedies.
func (r *Report) WriteText(w io.Writer) error {
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	r.writeLinks(out)
	for _, f := range r.Findings {
		text := f.Text
		if len(f.Hosts) > 0 && f.Check != linkCheck {
			text = "on " + someOf(f.Hosts) + ": " + text
		}
		fmt.Fprintf(out, "%s\t%s\t%s\n", f.Level, f.Check, human.Printable(text))
		if f.Remedy != "" {
			fmt.Fprintf(out, "\t\tremedy: %s\n", human.Printable(f.Remedy))
		}
	}
	fmt.Fprintf(out, "\n%s, %s\n", human.Count(r.Count(Problem), "problem"), human.Count(r.Count(Warning), "warning"))
	return out.Flush()
}

func (r *Report) writeLinks(out io.Writer) {
	const maxRows = 48
	if len(r.Links) == 0 {
		return
	}
	links := r.Links
	if len(links) > maxRows {
		links = slices.SortedStableFunc(slices.Values(links), func(a, b Measurement) int { return cmp.Compare(a.efficiency(), b.efficiency()) })
		links = links[:maxRows]
	}
	fmt.Fprintln(out, "RAIL\tFROM\tTO\tLATENCY\tGB/s THERE\tGB/s BACK\tPREDICTED\t")
	for _, m := range links {
		figures := fmt.Sprintf("%.1f µs\t%.3g\t%.3g", m.LatencyMicros, m.GBs[0], m.GBs[1])
		if m.Error != "" {
			figures = "-\t-\t-"
		}
		fmt.Fprintf(out, "%s\t%s\t%s\t%s\t%.3g\t%s\n", human.Printable(m.Rail),
			human.Printable(m.Hosts[0]), human.Printable(m.Hosts[1]), figures, m.PredictedGBs, m.Verdict)
	}
	if len(links) < len(r.Links) {
		fmt.Fprintf(out, "(the slowest %d of %d; --format json has all)\n", len(links), len(r.Links))
	}
	fmt.Fprintln(out)
}

func someOf(names []string) string {
	const shown = 6
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
