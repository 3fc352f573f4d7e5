package ib

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"strconv"
	"strings"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/ports"
)

// Options are the back end's settings. The zero value gives the defaults. Each
// comment names the variable that [Options.ReadSettings] reads, after WEFT_IB_ or
// NCCL_IB_.
type Options struct {
	// Disable turns the back end off (DISABLE).
	Disable bool

	// HCA selects ports: a comma list of name[:port], where a name is a prefix.
	// A leading ^ excludes them instead, and = asks for exact names (HCA).
	HCA string

	// GIDIndex fixes the GID of RoCE ports (GID_INDEX). Without it each port
	// takes a routable RoCE v2 address, IPv4 before IPv6, within AddrRange if
	// that is set (ADDR_RANGE). PreferIPv6 (ADDR_FAMILY=AF_INET6) and
	// PreferRoCEv1 (ROCE_VERSION_NUM=1) change the order.
	GIDIndex     *int
	AddrRange    netip.Prefix
	PreferIPv6   bool
	PreferRoCEv1 bool

	PKeyIndex    int // an index into the port's partition table (PKEY)
	TrafficClass int // 0 to 255 (TC)
	ServiceLevel int // 0 to 15 (SL)

	// A silent path is given up after 1 + Retries tries of 4.096 µs << Timeout
	// each (RETRY_CNT, TIMEOUT). The defaults, 6 and 16, make that 1.9 s.
	// More than 6 retries act as 6.
	Retries *int
	Timeout int

	// QueuePairs is the number for each pair of ports (QPS_PER_CONNECTION). The
	// default is 1, and a bond gets at least 2.
	QueuePairs int

	// AdaptiveRouting sends bulk data in a form that switches may reorder
	// (ADAPTIVE_ROUTING). By default it is on for InfiniBand and off for RoCE.
	AdaptiveRouting *bool

	NoInline          bool // never put data in the work request (USE_INLINE=0)
	NoRelaxedOrdering bool // keep PCI writes in order (PCI_RELAXED_ORDERING=0)

	// given has each variable as it was set, for errors that only Open can find.
	given map[string]transport.SettingError
}

const (
	defaultTimeout = 16
	maxTimeout     = 31
	maxRetries     = 6 // Soft-RoCE takes 7 to mean for ever
	maxQueuePairs  = 128
)

// ReadSettings reads the WEFT_IB_ variables and, where one is empty, its NCCL_IB_
// twin. A field whose variables are both empty is left alone. An error is a
// [*transport.SettingError].
func (o *Options) ReadSettings(getenv func(string) string) error {
	o.given = maps.Clone(o.given) // a copy of o may share it
	for _, s := range settings {
		name := "WEFT_IB_" + s.name
		if strings.TrimSpace(getenv(name)) == "" {
			name = "NCCL_IB_" + s.name
		}
		given := transport.SettingError{Name: name, Value: getenv(name)}
		value := strings.TrimSpace(given.Value)
		if value == "" {
			continue
		}
		if given.Err = s.set(o, value); given.Err != nil {
			return &given
		}
		if o.given == nil {
			o.given = map[string]transport.SettingError{}
		}
		o.given[s.name+"="+plain(value)] = given
	}
	return nil
}

type setter func(o *Options, value string) error

var settings = []struct {
	name string
	set  setter
}{
	{"DISABLE", number(0, 1, func(o *Options, n int) { o.Disable = n == 1 })},
	{"HCA", func(o *Options, value string) error {
		o.HCA = value
		_, err := ports.ParseFilter(value)
		return err
	}},
	{"GID_INDEX", numberOr(-1, ports.MaxGIDIndex, func(o *Options, n int) { o.GIDIndex = &n })},
	{"ADDR_RANGE", func(o *Options, value string) (err error) {
		if o.AddrRange, err = netip.ParsePrefix(value); err != nil {
			return errors.New("want a subnet, such as 10.1.0.0/16")
		}
		return nil
	}},
	{"ADDR_FAMILY", func(o *Options, value string) error {
		if o.PreferIPv6 = value == "AF_INET6"; !o.PreferIPv6 && value != "AF_INET" {
			return errors.New("want AF_INET or AF_INET6")
		}
		return nil
	}},
	{"ROCE_VERSION_NUM", number(1, 2, func(o *Options, n int) { o.PreferRoCEv1 = n == 1 })},
	{"PKEY", number(0, 0xffff, func(o *Options, n int) { o.PKeyIndex = n })},
	{"TC", numberOr(-1, 255, func(o *Options, n int) { o.TrafficClass = n })},
	{"SL", numberOr(-1, 15, func(o *Options, n int) { o.ServiceLevel = n })},
	{"RETRY_CNT", number(0, maxCount, func(o *Options, n int) { o.Retries = &n })},
	{"TIMEOUT", number(0, maxCount, func(o *Options, n int) {
		o.Timeout = min(cmp.Or(n, maxTimeout), maxTimeout) // to NCCL, 0 and 32 on are endless
	})},
	{"QPS_PER_CONNECTION", number(1, maxQueuePairs, func(o *Options, n int) { o.QueuePairs = n })},
	{"ADAPTIVE_ROUTING", numberOr(-2, 1, func(o *Options, n int) { o.AdaptiveRouting = new(n == 1) })},
	{"USE_INLINE", number(0, 1, func(o *Options, n int) { o.NoInline = n == 0 })},
	{"PCI_RELAXED_ORDERING", number(0, 2, func(o *Options, n int) { o.NoRelaxedOrdering = n == 0 })},
}

// maxCount admits the oversized retry counts and timeouts that job scripts
// written for NCCL often carry; they get the most that the adapter takes.
const maxCount = 255

// number reads a C integer, which may be octal or hexadecimal, as NCCL does.
func number(low, high int, set func(*Options, int)) setter {
	return func(o *Options, value string) error {
		n, err := strconv.ParseInt(value, 0, 32)
		if err != nil || int(n) < low || int(n) > high {
			return errRange(low, high)
		}
		set(o, int(n))
		return nil
	}
}

// numberOr also takes the negative value by which NCCL means its default.
func numberOr(unset, high int, set func(*Options, int)) setter {
	parse := number(0, high, set)
	return func(o *Options, value string) error {
		if value == strconv.Itoa(unset) {
			return nil
		}
		return parse(o, value)
	}
}

func errRange(low, high int) error { return fmt.Errorf("want a whole number from %d to %d", low, high) }

// check finds bad values in options that did not come from the environment.
func (o *Options) check() error {
	for _, field := range []struct {
		name        string
		value, high int
	}{
		{"GID_INDEX", *cmp.Or(o.GIDIndex, new(0)), ports.MaxGIDIndex},
		{"PKEY", o.PKeyIndex, 0xffff},
		{"TC", o.TrafficClass, 255},
		{"SL", o.ServiceLevel, 15},
		{"RETRY_CNT", *cmp.Or(o.Retries, new(0)), maxCount},
		{"TIMEOUT", o.Timeout, maxTimeout},
		{"QPS_PER_CONNECTION", o.QueuePairs, maxQueuePairs},
	} {
		if field.value < 0 || field.value > field.high {
			return o.settingError(field.name, field.value, errRange(0, field.high))
		}
	}
	return nil
}

// settingError quotes the variable that gave the value, if one did.
func (o *Options) settingError(name string, value any, err error) error {
	given, ok := o.given[fmt.Sprint(name, "=", value)]
	if !ok {
		given = transport.SettingError{Name: "WEFT_IB_" + name, Value: fmt.Sprint(value)}
	}
	given.Err = err
	return &given
}

// plain rewrites a number in decimal.
func plain(value string) string {
	if n, err := strconv.ParseInt(value, 0, 32); err == nil {
		return strconv.FormatInt(n, 10)
	}
	return value
}

func (o *Options) gidRule() ports.GIDRule {
	return ports.GIDRule{Index: o.GIDIndex, Range: o.AddrRange, PreferIPv6: o.PreferIPv6, PreferV1: o.PreferRoCEv1}
}

func (o *Options) retries() int { return min(*cmp.Or(o.Retries, new(maxRetries)), maxRetries) }
