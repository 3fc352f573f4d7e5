package trace

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

// Reads reports whether path is one of the job's own files, under any name.
func (j *Job) Reads(path string) bool {
	target, err := os.Stat(path)
	return err == nil && slices.ContainsFunc(j.files, func(f header) bool {
		source, err := os.Stat(f.path)
		return err == nil && os.SameFile(source, target)
	})
}

// Merge writes all the ranks' calls as one trace.
func (j *Job) Merge(w io.Writer) error {
	shifted := func(f header, t time.Time) time.Time { return t.Add(j.ClockShifts[f.host]) }
	first := slices.MinFunc(j.files, func(a, b header) int { return shifted(a, a.origin).Compare(shifted(b, b.origin)) })
	origin := shifted(first, first.origin)

	out := bufio.NewWriter(w) // It keeps its first error for Flush.
	separator := "[\n"
	for _, f := range j.files {
		fmt.Fprintf(out, "%s%s", separator, processLine(f.rank, f.host, origin.UnixNano()))
		separator = ",\n"
		_, err := readFile(f.path, func(_ *header, c call) {
			start := shifted(f, c.Start).Sub(origin)
			_, _ = out.Write(appendCall(out.AvailableBuffer(), &c.Event, f.rank, c.track, start, c.End.Sub(c.Start)))
		})
		if err != nil {
			return err
		}
	}
	fmt.Fprint(out, "\n]\n")
	return out.Flush()
}
