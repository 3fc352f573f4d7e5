// Package namefilter selects interfaces and RDMA ports by the lists that NCCL
// takes in NCCL_SOCKET_IFNAME and NCCL_IB_HCA.
package namefilter

import (
	"regexp"
	"strconv"
	"strings"
)

// AnyPort matches every port. Interfaces, which have none, pass it to Admits.
const AnyPort = -1

// Filter is a parsed list. The zero value admits everything.
type Filter struct {
	Exclude bool
	Entries []Entry
}

// Entry is one item of the list.
type Entry struct {
	Text  string // without the marks ^ and =
	Name  string // a prefix, unless the list starts with =
	exact bool
	port  int
}

// Parse reads [^][=]name[:port[:rail[:plane]]],... Rail and plane are ignored,
// since the topology graph finds the rails. So is a port that is no number.
func Parse(text string) Filter {
	text, exclude := strings.CutPrefix(strings.TrimSpace(text), "^")
	text, exact := strings.CutPrefix(text, "=")
	f := Filter{Exclude: exclude}
	for item := range strings.SplitSeq(text, ",") {
		// People repeat the marks on each name, as in ^lo,^docker.
		item = strings.TrimSpace(item)
		if exclude {
			item = strings.TrimPrefix(item, "^")
		}
		if exact {
			item = strings.TrimPrefix(item, "=")
		}
		fields := strings.Split(item+":", ":")
		port, err := strconv.Atoi(fields[1])
		if err != nil {
			port = AnyPort
		}
		if item != "" {
			f.Entries = append(f.Entries, Entry{Text: item, Name: fields[0], exact: exact, port: port})
		}
	}
	return f
}

var wellFormed = regexp.MustCompile(`^\s*([^:\s][^:]*(:([-+]?\d{1,9})?){0,3})?\s*$`)

// WellFormed reports whether an item of a list is blank, or a name with up to three numbers.
func WellFormed(item string) bool { return wellFormed.MatchString(item) }

// Matches says whether e names that port of that device.
func (e Entry) Matches(name string, port int) bool {
	named := name == e.Name || !e.exact && e.Name != "" && strings.HasPrefix(name, e.Name)
	return named && (e.port < 0 || port == AnyPort || port == e.port)
}

// Selects says that the filter names what to use, rather than what to leave out.
func (f Filter) Selects() bool { return len(f.Entries) > 0 && !f.Exclude }

// Admits says whether the port may be used, and gives the entry that matched it, if any.
func (f Filter) Admits(name string, port int) (entry string, ok bool) {
	for _, e := range f.Entries {
		if e.Matches(name, port) {
			return e.Text, !f.Exclude
		}
	}
	return "", !f.Selects()
}
