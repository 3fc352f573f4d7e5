package trace

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"text/tabwriter"

	"github.com/weftccl/weft/internal/base/human"
)

// maxRows keeps the table of a large job to the ranks that matter.
const maxRows = 16

// WriteText gives the verdict and a table of the ranks, the worst first.
func (j *Job) WriteText(w io.Writer) error {
	ranks := slices.Clone(j.Ranks)
	slices.SortStableFunc(ranks, func(a, b Rank) int { return cmp.Compare(b.Delay, a.Delay) })
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	switch worst := ranks[0]; {
	case j.Straggler != nil:
		fmt.Fprintf(out, "The others wait for rank %d on %q: it came last to %d of %d collectives and held them up for %v.\n",
			worst.Rank, worst.Host, worst.Last, j.Compared, human.Duration(worst.Delay))
	case j.Compared == 0:
		fmt.Fprintln(out, "No two ranks recorded the same allreduce, allgather, reduce-scatter, all-to-all or barrier, so there is nothing to compare.")
	default:
		fmt.Fprintf(out, "No one rank holds up the others in these %d collectives.\n", j.Compared)
	}
	if j.Missing > 0 {
		fmt.Fprintf(out, "The folder lacks the traces of at least %d of the ranks, and the slow one may be among them; copy every host's files into it.\n", j.Missing)
	}
	for _, r := range j.Ranks {
		if r.Unfinished {
			fmt.Fprintf(out, "The trace of rank %d on %q breaks off after %d calls: it died, did not close, or is still running.\n", r.Rank, r.Host, r.Calls)
		}
	}
	for _, host := range slices.Sorted(maps.Keys(j.ClockShifts)) {
		fmt.Fprintf(out, "The clock of %q is off; its calls are moved by %v.\n", host, human.Duration(j.ClockShifts[host]))
	}
	fmt.Fprintln(out, "\nRANK\tHOST\tCALLS\tIN CALLS\tCAME LAST\tDELAY CAUSED")
	for _, r := range ranks[:min(len(ranks), maxRows)] {
		fmt.Fprintf(out, "%d\t%q\t%d\t%v\t%d\t%v\n", r.Rank, r.Host, r.Calls, human.Duration(r.InCalls), r.Last, human.Duration(r.Delay))
	}
	if len(ranks) > maxRows {
		fmt.Fprintf(out, "(%d more ranks)\n", len(ranks)-maxRows)
	}
	return out.Flush()
}
