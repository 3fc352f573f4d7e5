package ib

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/weftccl/weft/internal/host/inspect"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/ports"
)

var (
	errDisabled  = errors.New("turned off by WEFT_IB_DISABLE or NCCL_IB_DISABLE")
	errNoAdapter = errors.New("no RDMA adapter in /sys/class/infiniband")
	errFiltered  = errors.New("left out by WEFT_IB_HCA or NCCL_IB_HCA")
)

var _ inspect.Surveyor = backEnd{}

func (b backEnd) Survey(root fs.FS, log *slog.Logger) ([]transport.Device, error) {
	found, err := scan(snapshot{root}, &b.opts, log)
	if err != nil {
		return nil, err
	}
	return describe(found, log), whyUnusable(found, &b.opts)
}

// machine is where ports are looked for: this host, or a copy of its sysfs.
type machine interface {
	tree() fs.FS
	adapters() []string
	portNumbers(adapter string) []string
	// complete adds what sysfs does not say about a port that looks usable.
	complete(p *ports.Port) (subnets []netip.Prefix)
	// explain adds what the machine knows to the reason for having no port.
	explain(err error) error
}

type snapshot struct{ root fs.FS }

func (s snapshot) tree() fs.FS                         { return s.root }
func (s snapshot) adapters() []string                  { return ports.Adapters(s.root) }
func (s snapshot) portNumbers(adapter string) []string { return ports.Numbers(s.root, adapter) }
func (snapshot) complete(*ports.Port) []netip.Prefix   { return nil }
func (snapshot) explain(err error) error               { return err }

// scan reads every port and applies the settings to it.
func scan(m machine, opts *Options, log *slog.Logger) ([]ports.Port, error) {
	if err := opts.check(); err != nil {
		return nil, err
	}
	filter, err := ports.ParseFilter(opts.HCA)
	if err != nil {
		return nil, opts.settingError("HCA", opts.HCA, err)
	}
	var found []ports.Port
	for _, adapter := range m.adapters() {
		for _, name := range m.portNumbers(adapter) {
			if number, err := strconv.Atoi(name); err == nil {
				found = append(found, ports.Read(m.tree(), adapter, number, opts.gidRule()))
			}
		}
	}
	ports.Sort(found)
	for i := range found {
		p := &found[i]
		switch entry, ok := filter.Admits(p.Adapter, p.Number); {
		case opts.Disable:
			p.Problem = errDisabled
		case !ok:
			p.Problem = errFiltered
		case entry != "":
			p.Named = true
			log.Info("RDMA port matches the HCA filter", "port", p.String(), "entry", entry)
		}
	}
	if opts.dropUnmet(found, log) {
		return scan(m, opts, log)
	}
	for _, entry := range filter.Entries {
		if !opts.Disable && !slices.ContainsFunc(found, func(p ports.Port) bool { return entry.Matches(p.Adapter, p.Number) }) {
			log.Warn("an entry of WEFT_IB_HCA or NCCL_IB_HCA matches no RDMA port", "entry", entry.Text, "ports", portNames(found))
		}
	}
	return found, nil
}

func isDown(p ports.Port) bool { return errors.Is(p.Problem, ports.ErrDown) }

// whyUnusable is nil if a port can be used.
func whyUnusable(found []ports.Port, opts *Options) error {
	var reasons []string
	var setting *transport.SettingError
	unmet := false
	for i := range found {
		p := &found[i]
		if p.Problem == nil {
			return nil
		}
		unmet = unmet || errors.Is(p.Problem, ports.ErrRuleUnmet)
		errors.As(p.Problem, &setting)
		reasons = append(reasons, fmt.Sprintf("%s: %v", p, p.Problem))
	}
	err := errors.New("no usable RDMA port: " + strings.Join(reasons, "; "))
	switch {
	case opts.Disable:
		return errDisabled
	case len(found) == 0:
		return errNoAdapter
	case setting != nil:
		return setting
	case unmet && opts.GIDIndex != nil:
		return opts.settingError("GID_INDEX", *opts.GIDIndex, fmt.Errorf("%w; unset it and each port finds its own", err))
	case unmet:
		return opts.settingError("ADDR_RANGE", opts.AddrRange, err)
	}
	return err
}

func describe(found []ports.Port, log *slog.Logger) []transport.Device {
	devices := make([]transport.Device, len(found))
	for i := range found {
		p := &found[i]
		d := transport.Device{
			Name: p.Adapter, Port: p.Number, PCIPath: p.PCIPath,
			GBs: p.Speed.GBs(), PathGBs: p.Speed.GBs(), Assumed: p.Speed == ports.Assumed,
			Used: p.Problem == nil, Near: p.Problem == nil,
			Reason:  "active " + p.LinkLayer() + " port",
			Details: map[string]any{"speed_source": p.Speed.Source, "link_layer": p.LinkLayer(), "gid_index": -1},
		}
		if len(p.GIDs) > 0 {
			d.Details["gid_index"] = p.GIDs[0].Index
			if addr := p.GIDs[0].Addr; addr.IsValid() {
				d.Details["gid"] = addr.String()
			}
		}
		if p.Netdev != "" {
			d.Details["netdev"] = p.Netdev
		}
		if p.Problem != nil {
			d.Reason = p.Problem.Error()
		} else if d.Assumed {
			log.Warn("RDMA port reports no known speed; assuming one", "port", p.String(), "gbs", d.GBs)
		}
		devices[i] = d
	}
	return devices
}

func portNames(found []ports.Port) string {
	names := make([]string, len(found))
	for i := range found {
		names[i] = found[i].String()
	}
	return strings.Join(names, ",")
}
