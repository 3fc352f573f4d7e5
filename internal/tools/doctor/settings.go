package doctor

import (
	"maps"
	"slices"
	"strings"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/host/settings"
)

const prefix = "WEFT_"

// checkSettings says where each setting came from, and returns as much of the
// configuration as it could read. It never shows the value of an unknown
// variable, which may be a misspelt token.
func (r *Report) checkSettings(environ []string) weft.Config {
	const check = "settings"
	values := map[string]string{}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		values[name] = value
	}
	getenv := func(name string) string { return values[name] }
	source, before := settings.Open(getenv), len(r.Findings)
	for _, warning := range source.Warnings {
		r.add(check, Warning, "correct the file, or its name in NCCL_CONF_FILE", "%v", warning)
	}
	var known []string
	for _, s := range settings.Table {
		known = append(known, s.Names()...)
		switch v := source.Get(s.Name); {
		case v.Err != nil:
			r.add(check, Problem, "correct it or unset it", "%v", v.Err)
		case v.Warning != nil:
			r.add(check, Warning, "correct it or unset it", "%v", v.Warning)
		case v.Name != "":
			r.ok(check, "%v", v)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if values[name] != "" {
			r.checkName(name, known)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(source.Files)) {
		r.checkName(name, known)
	}
	if len(r.Findings) == before {
		r.ok(check, "none is set, in the environment or in NCCL's files")
	}

	var cfg weft.Config
	if err := cfg.ReadSettings(settings.Quiet(getenv)); err != nil {
		if r.Count(Problem) == 0 {
			r.add(check, Problem, "correct it or unset it", "%s", plain(err))
		}
		return weft.Config{}
	}
	return cfg
}

// checkName finds a misspelt name. Of NCCL's, which has many more, it finds only
// those in the wrong letter case.
func (r *Report) checkName(name string, known []string) {
	upper := strings.ToUpper(name)
	meant := slices.MinFunc(known, func(a, b string) int { return editDistance(upper, a) - editDistance(upper, b) })
	distance := editDistance(upper, meant)
	switch {
	case name == meant, strings.HasPrefix(name, prefix+"TEST_"), strings.HasPrefix(name, "NCCL_") && distance > 0:
	case distance <= 1 || strings.HasPrefix(upper, prefix) && distance <= (len(meant)-len(prefix)+1)/3:
		r.add("settings", Warning, "rename it to "+meant, "%s is no setting of weft's, and is ignored", name)
	case strings.HasPrefix(name, prefix):
		r.add("settings", Warning, "unset it, or find the right name in docs/settings.md", "%s is no setting of weft's, and is ignored", name)
	}
}

func plain(err error) string { return strings.TrimPrefix(err.Error(), "weft: ") }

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
