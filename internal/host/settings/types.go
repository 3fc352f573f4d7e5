package settings

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/host/namefilter"
	"github.com/weftccl/weft/transport"
)

// Type reads one kind of value. A nil value stands for the default.
type Type struct {
	want   string // what parse takes, for errors
	secret bool
	parse  func(text string) (value any, ok bool)

	// nccl returns what NCCL makes of any text. Without it, NCCL takes what parse does.
	nccl func(text string) any
	// vet gives the reason, if any, why NCCL would pass over a well-formed value.
	vet func(text string) error
}

// or adds words that ask for the default.
func (t Type) or(words ...string) Type {
	parse := t.parse
	t.parse = func(s string) (any, bool) {
		if slices.Contains(words, strings.ToLower(s)) {
			return nil, true
		}
		return parse(s)
	}
	if nccl := t.nccl; nccl != nil {
		t.nccl = func(s string) any {
			if slices.Contains(words, strconv.Itoa(strtol(s))) {
				return nil
			}
			return nccl(s)
		}
	}
	return t
}

// Clean drops the spaces and quotes around a value, which Docker's env files and
// YAML pass on where a shell would not.
func Clean(s string) string {
	s = strings.TrimSpace(s)
	for _, quotes := range [][2]string{{`"`, `"`}, {"'", "'"}, {"“", "”"}} {
		if inner, ok := strings.CutPrefix(s, quotes[0]); ok && strings.HasSuffix(inner, quotes[1]) {
			return strings.TrimSpace(strings.TrimSuffix(inner, quotes[1]))
		}
	}
	return s
}

// ParseSwitch reads the usual spellings of true and false.
func ParseSwitch(s string) (on, ok bool) {
	s = strings.ToLower(s)
	on = slices.Contains([]string{"1", "true", "t", "yes", "y", "on", "enable", "enabled"}, s)
	return on, on || slices.Contains([]string{"0", "false", "f", "no", "n", "off", "disable", "disabled", "none"}, s)
}

var (
	unit     = regexp.MustCompile(`\s*\pL+\s*`)
	longUnit = regexp.MustCompile(`^(?:(ms|us|s)ec(?:ond)?|(m)in(?:ute)?|(h)(?:ou)?r)s?$`)
)

// ParseDuration reads a Go duration that may have spaces and whole words, as in "1 hour 30 min".
func ParseDuration(s string) (time.Duration, error) {
	return time.ParseDuration(unit.ReplaceAllStringFunc(strings.ToLower(s), func(u string) string {
		return longUnit.ReplaceAllString(strings.Replace(strings.TrimSpace(u), "milli", "m", 1), "$1$2$3")
	}))
}

// Logger writes weft's messages of at least a level to standard error.
func Logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})).With("from", "weft")
}

var (
	text   = Type{parse: func(s string) (any, bool) { return s, true }}
	secret = Type{parse: text.parse, secret: true}
	word   = Type{parse: func(s string) (any, bool) { return strings.ReplaceAll(strings.ToLower(s), "_", "-"), true }}
	path   = Type{parse: func(s string) (any, bool) { return expandHome(s), true }}

	list = Type{want: "a list such as shm,socket", parse: func(s string) (any, bool) {
		names := strings.FieldsFunc(strings.ToLower(s), func(r rune) bool { return strings.ContainsRune(",; \t\"'", r) })
		return names, len(names) > 0
	}}

	onOff = Type{
		want:  "1 or 0",
		parse: func(s string) (any, bool) { return ParseSwitch(s) },
		nccl:  func(s string) any { return strtol(s) != 0 },
	}

	// NCCL turns such a switch on for no other number.
	onlyOne = Type{want: onOff.want, parse: onOff.parse, nccl: func(s string) any { return strtol(s) == 1 }}

	distance = Type{
		want: "LOC, PIX, PXB, P2C, PHB or SYS, or a number from 0 to 5",
		parse: func(s string) (any, bool) {
			if on, ok := ParseSwitch(s); ok && !on {
				return graph.LOC.String(), true
			}
			level := ncclDistance(strings.ToUpper(s))
			n, err := strconv.ParseUint(s, 0, 8)
			return level, level == strings.ToUpper(s) || err == nil && n <= 5
		},
		nccl: ncclDistance,
	}

	// With one worker there are none beside the calling thread.
	workerCount = integer(1, transport.MaxWorkers, ignore)
	workers     = Type{want: workerCount.want + ", auto or off", parse: func(s string) (any, bool) {
		if on, ok := ParseSwitch(s); ok && !on {
			return 1, true
		}
		return workerCount.parse(s)
	}}.or("auto", "default")

	encryption = Type{want: "auto, always or off", parse: func(s string) (any, bool) {
		on, ok := ParseSwitch(s)
		if on || strings.EqualFold(s, "always") {
			return transport.EncryptAlways, true
		}
		return transport.EncryptOff, ok || strings.EqualFold(s, "never")
	}}

	duration = Type{want: "a positive duration with a unit, such as 30s, 10m or 2h", parse: func(s string) (any, bool) {
		d, err := ParseDuration(s)
		return d, err == nil && d > 0
	}}

	logLevel = Type{want: "debug, info, warn, error or off", parse: func(s string) (any, bool) {
		level := slog.LevelInfo
		if on, ok := ParseSwitch(s); ok && !on {
			return slog.New(slog.DiscardHandler), true
		} else if !on && level.UnmarshalText([]byte(strings.Replace(strings.ToLower(s), "warning", "warn", 1))) != nil {
			return nil, false
		}
		return Logger(level), true
	}}

	traceFolder = Type{parse: func(s string) (any, bool) {
		if on, ok := ParseSwitch(s); !ok {
			return path.parse(s)
		} else if on {
			return "weft-trace", true
		}
		return nil, true
	}}

	topologyFile = Type{parse: path.parse, vet: func(s string) error {
		_, err := graph.ReadFile(expandHome(s))
		return err
	}}

	interfaces = Type{
		want:  "a list of interfaces such as eth0,eth1 or =bond0 or ^docker",
		parse: func(s string) (any, bool) { return s, named.MatchString(strings.TrimLeft(s, "^=")) },
		vet: func(s string) error {
			if len(s) == 1 {
				return errors.New("NCCL takes no name of one letter")
			}
			return nil
		},
	}
	named = regexp.MustCompile(`(^|,)\s*[^\s,:^=]`)

	adapters = Type{
		want:  "a list of adapters or adapter:port, such as mlx5_0,mlx5_1:1",
		parse: func(s string) (any, bool) { return s, ncclAdapters(s) == s },
		nccl:  func(s string) any { return ncclAdapters(s) },
	}

	family = Type{
		want: "AF_INET or AF_INET6",
		parse: func(s string) (any, bool) {
			name, ok := map[string]string{"inet": "AF_INET", "ipv4": "AF_INET", "inet6": "AF_INET6", "ipv6": "AF_INET6"}[strings.TrimPrefix(strings.ToLower(s), "af_")]
			return name, ok
		},
		nccl: func(s string) any {
			if s == "AF_INET6" {
				return s
			}
			return "AF_INET"
		},
	}

	subnet = Type{want: "a subnet, such as 10.1.0.0/16", parse: func(s string) (any, bool) {
		prefix, err := netip.ParsePrefix(s)
		return prefix, err == nil
	}}

	// To NCCL, 0 and all from 32 on are endless, which here is the longest that adapters take.
	ibTimeout = Type{
		want: "a whole number from 0 to 31",
		parse: func(s string) (any, bool) {
			n, err := strconv.ParseUint(s, 0, 8)
			return min(cmp.Or(int(n), 31), 31), err == nil
		},
		nccl: func(s string) any { return int(min(cmp.Or(uint(strtol(s)), 31), 31)) },
	}

	relaxedOrdering = Type{
		want: "0, 1 or 2",
		parse: func(s string) (any, bool) {
			on, ok := ParseSwitch(s)
			return on || s == "2", ok || s == "2"
		},
		nccl: func(s string) any { return strtol(s) == 1 || strtol(s) == 2 },
	}.or("auto")

	plugins = Type{
		want: `a path, a file name, a short name or "none"`,
		parse: func(s string) (any, bool) {
			if on, ok := ParseSwitch(s); ok && !on {
				return "none", true
			}
			return s, strings.Trim(s, ", \t") != ""
		},
		nccl: func(s string) any {
			if strings.EqualFold(s, "none") || strings.Trim(s, ", \t") == "" {
				return "none"
			}
			return s
		},
	}
)

// ncclDistance reads the name of a class of path, or one of the numbers that came before the names.
func ncclDistance(s string) any {
	for class := range graph.DIS {
		if s == class.String() {
			return s
		}
	}
	if s == "" || s[0] < '0' || s[0] > '9' {
		return nil
	}
	numbered := []graph.Class{graph.LOC, graph.PIX, graph.PXB, graph.PHB, graph.SYS}
	return numbered[min(strtol(s), len(numbered)-1)].String()
}

func expandHome(name string) string {
	if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(name, "~/") {
		return home + name[1:]
	}
	return name
}

// integer takes C's octal and hexadecimal too. NCCL checks no range, and fit
// says what becomes of a number outside it.
func integer(low, high int, fit func(n, low, high int) any) Type {
	return Type{
		want: fmt.Sprintf("a whole number from %d to %d", low, high),
		parse: func(s string) (any, bool) {
			n, err := strconv.ParseInt(s, 0, 32)
			return int(n), err == nil && low <= int(n) && int(n) <= high
		},
		nccl: func(s string) any {
			n := strtol(s)
			if n < low || n > high {
				return fit(n, low, high)
			}
			return n
		},
	}
}

func ignore(_, _, _ int) any     { return nil }
func clamp(n, low, high int) any { return min(max(n, low), high) }
func lowBits(n, _, high int) any { return n & high }

var cInteger = regexp.MustCompile(`^[-+]?(0[xX][[:xdigit:]]+|0[0-7]*|\d+)`)

// strtol reads a number as NCCL does: the digits that s starts with, or else 0.
func strtol(s string) int {
	n, _ := strconv.ParseInt(cInteger.FindString(strings.TrimSpace(s)), 0, 0) // too many digits give the limit
	return int(n)
}

// ncclAdapters mends the entries of [^][=]name[:port[:rail[:plane]]],... as NCCL
// reads them: one with no name is dropped, and a port is the digits it starts with.
func ncclAdapters(s string) string {
	rest := strings.TrimPrefix(strings.TrimPrefix(s, "^"), "=")
	entries := strings.Split(rest, ",")
	for i, entry := range entries {
		name, port, _ := strings.Cut(entry, ":")
		switch {
		case namefilter.WellFormed(entry):
		case strings.TrimSpace(name) == "":
			entries[i] = ""
		case strings.HasPrefix(port, ":"):
			entries[i] = name
		default:
			entries[i] = fmt.Sprint(name, ":", int16(strtol(port)))
		}
	}
	return strings.TrimSuffix(s, rest) + strings.Join(entries, ",")
}
