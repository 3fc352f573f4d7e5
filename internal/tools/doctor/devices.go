package doctor

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/inspect"
	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/tools/devices"
	"github.com/weftccl/weft/transport/ncclnet"
)

const deviceCheck = "devices"

func (r *Report) checkDevices(cfg weft.Config, loopback bool, find func(weft.Config) (devices.List, error)) devices.List {
	log := &warningLog{}
	cfg.Log = slog.New(log)
	list, err := find(cfg)
	if err != nil {
		r.add(deviceCheck, Problem, "correct the setting named here, or unset it", "%s", plain(err))
		return nil
	}
	for _, text := range log.texts {
		r.add(deviceCheck, Warning, "correct the setting or the topology file that it refers to; `weft devices` and `weft topo` show what was found", "%s", text)
	}
	transports, gpus := list.Split()
	network := false
	for _, d := range transports {
		switch {
		case d.Transport == shmem.Transport || d.Name == "":
		case d.Used:
			text, _ := d.Details["address"].(string)
			addr, _ := netip.ParseAddr(text)
			network = network || d.Transport != "socket" || d.Name != "lo" && d.Name != "lo0" || addr.IsGlobalUnicast()
			r.checkUsedDevice(d)
		case d.Transport == "ib":
			r.checkUnusedPort(d, list)
		}
	}
	if !network && !loopback {
		r.add(deviceCheck, Warning, "bring an interface up and give it an address, or widen WEFT_SOCKET_IFNAME and WEFT_TRANSPORT",
			"no device reaches another host, so a job must fit on this one")
	}
	r.listGPUs(gpus)
	return list
}

func (r *Report) checkUsedDevice(d devices.Row) {
	// A port and its slot are seldom an exact match.
	if d.PathGBs > 0 && d.PathGBs < 0.8*d.GBs && !d.Assumed {
		r.add(deviceCheck, Warning, "move the card to a wider slot, or run the rank on the card's NUMA node; `weft topo` marks the narrow link",
			"%s %s is held back by the way to it: %s", d.Transport, d.Label(), d.Speed())
	} else {
		r.ok(deviceCheck, "%s %s: %s", d.Transport, d.Label(), d.Speed())
	}
	text, _ := d.Details["gid"].(string)
	gid, err := netip.ParseAddr(text)
	switch {
	case err != nil || d.Details["link_layer"] != "RoCE":
	case gid.Unmap().IsLinkLocalUnicast():
		r.add("gid", Warning, "give the port's interface an IP address, and unset WEFT_IB_GID_INDEX and NCCL_IB_GID_INDEX",
			"%s uses GID %v, which is link-local and cannot cross a router", d.Label(), d.Details["gid_index"])
	default:
		r.ok("gid", "%s uses GID %v (%s)", d.Label(), d.Details["gid_index"], gid.Unmap())
	}
}

func (r *Report) checkUnusedPort(d devices.Row, list devices.List) {
	level := Warning
	if slices.ContainsFunc(list, func(other devices.Row) bool { return other.Transport == "ib" && other.Used }) {
		level = Note // Many hosts have a port with no cable.
	}
	check, remedy := deviceCheck, "install rdma-core (libibverbs and its providers), and give a container /dev/infiniband"
	switch {
	case strings.Contains(d.Reason, prefix):
		level, remedy = Note, "unset the variable if the port should carry traffic"
	case strings.Contains(d.Reason, "not active"):
		remedy = "check its cable, its switch port and, on InfiniBand, the subnet manager"
	case strings.Contains(d.Reason, "GID"):
		check, remedy = "gid", "give the port's interface an IP address in this network namespace"
	case strings.Contains(d.Reason, "iWARP"), strings.Contains(d.Reason, "link layer"):
		remedy = "set the adapter to RoCE, or name its vendor's NCCL plugin in WEFT_NET_PLUGIN"
	}
	r.add(check, level, remedy, "RDMA port %s is not used: %s", d.Label(), d.Reason)
}

func (r *Report) checkPlugin(cfg weft.Config, list devices.List) {
	const check = "plugin"
	file, err := ncclnet.New(cfg.NetPlugin).(inspect.PluginFinder).FindPlugin(slog.New(slog.DiscardHandler))
	at := slices.IndexFunc(list, func(d devices.Row) bool { return d.Transport == "ncclnet" })
	switch {
	case settings.ForNCCL(err): // a job goes on without it, and the check of devices has warned
	case errs.IsSetting(err):
		r.add(check, Problem, "give its full path in WEFT_NET_PLUGIN, or its folder in NCCL_ROOT", "%v", err)
	case err != nil:
		r.ok(check, "none is asked for; %v", err)
	case at < 0 || list[at].Used:
		r.ok(check, "found %s", file)
	default:
		r.add(check, Note, "name it in WEFT_NET_PLUGIN to make this an error, or set that to none", "%s is not used: %s", file, list[at].Reason)
	}
}

// warningLog is a slog.Handler that keeps the warnings, as text.
type warningLog struct {
	mu    sync.Mutex
	texts []string
}

func (*warningLog) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }
func (l *warningLog) WithAttrs([]slog.Attr) slog.Handler             { return l }
func (l *warningLog) WithGroup(string) slog.Handler                  { return l }

func (l *warningLog) Handle(_ context.Context, record slog.Record) error {
	var attrs []string
	record.Attrs(func(a slog.Attr) bool {
		attrs = append(attrs, a.String())
		return true
	})
	text := record.Message
	if attrs != nil {
		text = fmt.Sprintf("%s (%s)", text, strings.Join(attrs, ", "))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.texts = append(l.texts, text)
	return nil
}
