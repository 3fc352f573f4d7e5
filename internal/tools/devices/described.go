package devices

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing/fstest"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/inspect"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib"
)

var warnings = settings.Logger(slog.LevelWarn)

// FromSnapshot judges the machine whose sys/ is in root, for an unpinned rank.
func FromSnapshot(root fs.FS, cfg weft.Config) (List, error) {
	g := graph.Detect(root)
	ports, err := ib.New(cfg.IB).(inspect.Surveyor).Survey(root, cmp.Or(cfg.Log, warnings))
	for i := range ports {
		p := &ports[i]
		at := slices.IndexFunc(g.Nodes, func(n graph.Node) bool { return n.RDMA && n.Name == p.Name && n.Port == p.Port })
		if at >= 0 {
			p.PathGBs = plan.PathGBs(g, at, p.GBs)
		}
	}
	return judge(cfg, g, ports, err)
}

// FromFile judges the machine that a topology file describes.
func FromFile(g *graph.Graph, cfg weft.Config) (List, error) {
	// The back end judges ports from sysfs, so it gets one that holds the file's.
	tree := fstest.MapFS{}
	var ports []transport.Device
	for _, node := range g.Of(graph.Net) {
		if !g.Nodes[node].RDMA {
			continue
		}
		d := deviceAt(g, node)
		d.Port = max(g.Nodes[node].Port, 1)
		d.Details = map[string]any{"speed_source": "topology file"}
		if g.Nodes[node].Down {
			d.Reason = cmp.Or(g.Nodes[node].Standby, "down, or ruled out by the file")
		} else {
			d.Reason = "its name is no adapter's" // unless the back end has a verdict, below
			dir := path.Join("sys/class/infiniband", d.Name, "ports", strconv.Itoa(d.Port))
			tree[dir+"/state"] = &fstest.MapFile{Data: []byte("4: ACTIVE")}
			tree[dir+"/link_layer"] = &fstest.MapFile{Data: []byte("InfiniBand")}
			tree[dir+"/rate"] = &fstest.MapFile{Data: []byte("100 Gb/sec (4X EDR)")}
		}
		ports = append(ports, d)
	}
	backEnd := ib.New(ib.Options{Disable: cfg.IB.Disable, HCA: cfg.IB.HCA})
	judged, err := backEnd.(inspect.Surveyor).Survey(tree, cmp.Or(cfg.Log, warnings))
	for i := range ports {
		p := &ports[i]
		if at := slices.IndexFunc(judged, func(d transport.Device) bool { return d.Name == p.Name && d.Port == p.Port }); at >= 0 {
			p.Used, p.Reason = judged[at].Used, judged[at].Reason
			if p.Used {
				p.Reason = "an RDMA port in the file"
			}
		}
	}
	if len(ports) == 0 && !errs.IsSetting(err) {
		err = errors.New("the file has no RDMA port")
	}
	return judge(cfg, g, ports, err)
}

func deviceAt(g *graph.Graph, node int) transport.Device {
	n := g.Nodes[node]
	link := g.Links[n.Up]
	d := transport.Device{Name: n.Name, GBs: link.GBs, Assumed: link.Assumed, PathGBs: plan.PathGBs(g, node, link.GBs), Near: true}
	if d.Name == "" {
		d.Name = fmt.Sprint("net", n.Index)
	}
	return d
}

// standIn is a transport that opens nothing, so that the registry can read WEFT_TRANSPORT
// for another machine.
type standIn struct {
	transport.Endpoint
	name string
}

func (s standIn) Name() string { return s.name }

func (s standIn) Open(context.Context, transport.Env) (transport.Endpoint, error) { return s, nil }

func judge(cfg weft.Config, g *graph.Graph, ports []transport.Device, portsErr error) (List, error) {
	interfaces, interfacesErr := judgeInterfaces(g, cfg.SocketIfname)
	candidates := []transport.Transport{standIn{name: shmem.Transport}, standIn{name: "ncclnet"}, standIn{name: "ib"}, standIn{name: "socket"}}
	for _, t := range slices.Concat(cfg.Plugins, transport.Registered()) {
		candidates = append(candidates, standIn{name: t.Name()})
	}
	listed, err := transport.Open(context.Background(), transport.Env{Log: warnings}, candidates, cfg.Transports)
	if err != nil {
		return nil, err
	}
	report := []transport.Verdict{{Name: "ib", Devices: ports}, {Name: "socket", Devices: interfaces}}
	for i, err := range []error{portsErr, interfacesErr} {
		switch v := &report[i]; {
		case listed.Endpoint(v.Name) == nil:
			v.Reason = "not listed in WEFT_TRANSPORT"
		case errs.IsSetting(err):
			return nil, err
		case err != nil:
			v.Reason = err.Error()
		default:
			v.Used = true
		}
	}
	list := fromReport(report)
	return append(list, describedGPUs(cfg, g, list)...), nil
}

func judgeInterfaces(g *graph.Graph, ifname string) ([]transport.Device, error) {
	var found []transport.Device
	var described []netif.Described
	for _, node := range g.Of(graph.Net) {
		if n := g.Nodes[node]; !n.RDMA {
			d := deviceAt(g, node)
			found = append(found, d)
			described = append(described, netif.Described{
				Name: d.Name, Down: n.Down, ForContainers: n.Standby == "serves this host's containers",
			})
		}
	}
	if len(found) == 0 {
		return nil, errors.New("no network interface is described")
	}
	verdicts, err := netif.ChooseAmong(described, ifname)
	for i, v := range verdicts {
		found[i].Used = v.Used
		found[i].Reason = strings.Replace(v.Reason, "with a routable address", "supposing that it has an address", 1)
		if v.Reason == "no address" {
			found[i].Reason = "serves this host's containers"
		}
	}
	return found, err
}
