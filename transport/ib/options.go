package ib

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"

	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/ports"
)

// Options are the back end's settings. The zero value gives the defaults. Each
// tag names the variable that [Options.ReadSettings] reads.
type Options struct {
	// Disable turns the back end off.
	Disable bool `setting:"WEFT_IB_DISABLE"`

	// HCA selects ports: a comma list of name[:port], where a name is a prefix.
	// A leading ^ excludes them instead, and = asks for exact names.
	HCA string `setting:"WEFT_IB_HCA"`

	// GIDIndex fixes the GID of RoCE ports. Without it each port takes a routable
	// RoCE v2 address, IPv4 before IPv6, within AddrRange if that is set.
	// PreferIPv6 and PreferRoCEv1 change the order.
	GIDIndex     *int         `setting:"WEFT_IB_GID_INDEX"`
	AddrRange    netip.Prefix `setting:"WEFT_IB_ADDR_RANGE"`
	PreferIPv6   bool         `setting:"WEFT_IB_ADDR_FAMILY=AF_INET6"`
	PreferRoCEv1 bool         `setting:"WEFT_IB_ROCE_VERSION_NUM=1"`

	PKeyIndex    int `setting:"WEFT_IB_PKEY"` // an index into the port's partition table
	TrafficClass int `setting:"WEFT_IB_TC"`   // 0 to 255
	ServiceLevel int `setting:"WEFT_IB_SL"`   // 0 to 15

	// A silent path is given up after 1 + Retries tries of 4.096 µs << Timeout
	// each. The defaults, 6 and 16, make that 1.9 s. More than 6 retries act as 6.
	Retries *int `setting:"WEFT_IB_RETRY_CNT"`
	Timeout int  `setting:"WEFT_IB_TIMEOUT"`

	// QueuePairs is the number for each pair of ports. The default is 1, and a
	// bond gets at least 2.
	QueuePairs int `setting:"WEFT_IB_QPS_PER_CONNECTION"`

	// AdaptiveRouting sends bulk data in a form that switches may reorder. By
	// default it is on for InfiniBand and off for RoCE.
	AdaptiveRouting *bool `setting:"WEFT_IB_ADAPTIVE_ROUTING"`

	NoInline          bool `setting:"WEFT_IB_USE_INLINE=false"`           // never put data in the work request
	NoECE             bool `setting:"WEFT_IB_ECE_ENABLE=false"`           // do not negotiate the vendor's options
	NoRelaxedOrdering bool `setting:"WEFT_IB_PCI_RELAXED_ORDERING=false"` // keep PCI writes in order

	given *settings.Given
}

const (
	defaultTimeout = 16
	maxRetries     = 6 // Soft-RoCE takes 7 to mean for ever
	maxQueuePairs  = 128
)

// ReadSettings reads the WEFT_IB_ variables and, where one is empty, its NCCL_IB_
// twin, and then NCCL's files. A field that none of them sets is left alone. An
// error is a [*transport.SettingError]; a wrong value under NCCL's name only
// gets a warning, on standard error.
func (o *Options) ReadSettings(getenv func(string) string) (err error) {
	o.given, err = o.given.Fill(o, getenv, nil)
	return err
}

// check finds bad values in options that did not come from the environment.
func (o *Options) check() error { return settings.CheckNumbers(o) }

// settingError quotes the variable that gave the value, if one did.
func (o *Options) settingError(name string, value any, err error) error {
	return o.given.Explain(&transport.SettingError{Name: "WEFT_IB_" + name, Value: fmt.Sprint(value), Err: err})
}

// dropUnmet forgets a choice of GID that was made for NCCL and that no port meets,
// as when a container inherits the host's nccl.conf. It reports whether it did.
func (o *Options) dropUnmet(found []ports.Port, log *slog.Logger) bool {
	err := whyUnusable(found, o)
	if !settings.ForNCCL(err) {
		return false
	}
	log.Warn("a setting for NCCL cannot be met, so each RDMA port finds its own GID", "cause", err)
	if o.GIDIndex != nil {
		o.GIDIndex = nil
	} else {
		o.AddrRange = netip.Prefix{}
	}
	return true
}

func (o *Options) gidRule() ports.GIDRule {
	return ports.GIDRule{Index: o.GIDIndex, Range: o.AddrRange, PreferIPv6: o.PreferIPv6, PreferV1: o.PreferRoCEv1}
}

func (o *Options) retries() int { return min(*cmp.Or(o.Retries, new(maxRetries)), maxRetries) }
