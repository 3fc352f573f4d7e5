package ports

import (
	"fmt"
	"strconv"
	"strings"
)

// Filter selects ports in the syntax of NCCL_IB_HCA. The zero value takes all.
type Filter struct {
	exclude, exact bool
	entries        []entry
}

type entry struct {
	text, name string
	port       int // negative: any
}

// ParseFilter reads [^][=]name[:port[:rail[:plane]]],... Rail and plane are
// checked and then ignored, since the topology graph finds the rails.
func ParseFilter(spec string) (Filter, error) {
	var f Filter
	spec, f.exclude = strings.CutPrefix(strings.TrimSpace(spec), "^")
	spec, f.exact = strings.CutPrefix(spec, "=")
	for item := range strings.SplitSeq(spec, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		fields := strings.Split(item, ":")
		e := entry{text: item, name: fields[0], port: -1}
		valid := e.name != "" && len(fields) <= 4
		for i, field := range fields[1:] {
			if field == "" {
				continue
			}
			n, err := strconv.Atoi(field)
			valid = valid && err == nil
			if i == 0 {
				e.port = n
			}
		}
		if !valid {
			return Filter{}, fmt.Errorf("%q is not an adapter or adapter:port, such as mlx5_0:1", item)
		}
		f.entries = append(f.entries, e)
	}
	return f, nil
}

func (f Filter) matches(e entry, p *Port) bool {
	named := p.Adapter == e.name || !f.exact && strings.HasPrefix(p.Adapter, e.name)
	return named && (e.port < 0 || e.port == p.Number)
}

// Admits says whether p may be used, and gives the entry that matched it, if any.
func (f Filter) Admits(p *Port) (entry string, ok bool) {
	for _, e := range f.entries {
		if f.matches(e, p) {
			return e.text, !f.exclude
		}
	}
	return "", f.exclude || len(f.entries) == 0
}

// Unmatched lists the entries that match none of the ports.
func (f Filter) Unmatched(all []Port) []string {
	var idle []string
next:
	for _, e := range f.entries {
		for i := range all {
			if f.matches(e, &all[i]) {
				continue next
			}
		}
		idle = append(idle, e.text)
	}
	return idle
}
