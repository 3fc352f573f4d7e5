package netif

import (
	"errors"
	"slices"
	"strings"
)

// filter is a parsed list of interface names in NCCL's syntax.
type filter struct {
	exclude, exact bool
	names          []string
}

func parseFilter(text string) (filter, error) {
	var f filter
	if text = strings.TrimSpace(text); text == "" {
		return f, nil
	}
	text, f.exclude = strings.CutPrefix(text, "^")
	text, f.exact = strings.CutPrefix(text, "=")
	for name := range strings.SplitSeq(text, ",") {
		// NCCL reads what follows a colon as a port, which interfaces lack. People
		// also repeat the marks on each name, as in ^lo,^docker.
		name, _, _ = strings.Cut(strings.TrimSpace(name), ":")
		if f.exclude {
			name = strings.TrimPrefix(name, "^")
		}
		if f.exact {
			name = strings.TrimPrefix(name, "=")
		}
		if name != "" {
			f.names = append(f.names, name)
		}
	}
	if len(f.names) == 0 {
		return f, errors.New("names no interface; write a list such as eth0,eth1 or =bond0 or ^docker")
	}
	return f, nil
}

// selects reports whether the filter names the interfaces to use.
func (f filter) selects() bool { return len(f.names) > 0 && !f.exclude }

func (f filter) admits(name string) bool {
	listed := slices.ContainsFunc(f.names, func(n string) bool {
		return n == name || !f.exact && strings.HasPrefix(name, n)
	})
	return listed == f.selects()
}
