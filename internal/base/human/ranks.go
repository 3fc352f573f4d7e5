package human

import (
	"fmt"
	"strconv"
	"strings"
)

// Ranks puts sorted ranks into words, such as "rank 3" or "ranks 1, 4-7". A very
// long list is cut short.
func Ranks(ranks []int) string {
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	const maxRuns = 32
	var runs []string
	for len(ranks) > 0 && len(runs) < maxRuns {
		n := 1
		for n < len(ranks) && ranks[n] == ranks[0]+n {
			n++
		}
		if n < 4 {
			n = 1
			runs = append(runs, strconv.Itoa(ranks[0]))
		} else {
			runs = append(runs, fmt.Sprintf("%d-%d", ranks[0], ranks[n-1]))
		}
		ranks = ranks[n:]
	}
	text := "ranks " + strings.Join(runs, ", ")
	if len(ranks) > 0 {
		text += fmt.Sprintf(" and %d more", len(ranks))
	}
	return text
}
