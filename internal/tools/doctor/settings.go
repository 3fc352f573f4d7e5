package doctor

import (
	"maps"
	"slices"
	"strings"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/launch"
)

const prefix = "WEFT_"

// readElsewhere are the variables of the NCCL export, the Python package and the
// test scripts.
var readElsewhere = []string{"WEFT_NET_STREAMS", "WEFT_LIBRARY", "WEFT_TOOLS", "WEFT_TEST_RDMA"}

// knownSettings watches what the readers ask for, so that no list can go stale.
func knownSettings() []string {
	known := slices.Clone(readElsewhere)
	record := func(name string) string {
		if strings.HasPrefix(name, prefix) {
			known = append(known, name)
		}
		return ""
	}
	// With nothing set, neither has anything to refuse.
	_ = new(weft.Config).ReadSettings(record)
	_, _ = launch.Detect(record)
	return known
}

// checkSettings returns as much of the configuration as it could read. It never
// shows the value of an unknown variable, which may be a misspelt token.
func (r *Report) checkSettings(environ []string) weft.Config {
	const check = "settings"
	values := map[string]string{}
	for _, entry := range environ {
		if name, value, _ := strings.Cut(entry, "="); value != "" {
			values[name] = value
		}
	}
	known, before := knownSettings(), len(r.Findings)
	var set []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		upper := strings.ToUpper(name)
		meant, distance := nearest(upper, known)
		switch {
		case slices.Contains(known, name):
			set = append(set, name)
		case distance <= 1 || strings.HasPrefix(upper, prefix) && distance <= (len(meant)-len(prefix)+1)/3:
			r.add(check, Warning, "rename it to "+meant, "%s is no setting of weft's, and is ignored", name)
		case strings.HasPrefix(name, prefix):
			r.add(check, Warning, "unset it, or find the right name in docs/settings.md", "%s is no setting of weft's, and is ignored", name)
		}
	}

	var cfg weft.Config
	if err := cfg.ReadSettings(func(name string) string { return values[name] }); err != nil {
		r.add(check, Problem, "correct it or unset it", "%s", plain(err))
		return weft.Config{}
	}
	switch {
	case len(r.Findings) > before:
	case set == nil:
		r.ok(check, "no %s variable is set", prefix)
	default:
		r.ok(check, "set: %s", strings.Join(set, ", "))
	}
	return cfg
}

func plain(err error) string { return strings.TrimPrefix(err.Error(), "weft: ") }

func nearest(name string, known []string) (best string, distance int) {
	for i, candidate := range known {
		if d := editDistance(name, candidate); i == 0 || d < distance {
			best, distance = candidate, d
		}
	}
	return best, distance
}

// editDistance counts the letters to add, drop or change.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
