package ib

import (
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/Mellanox/rdmamap"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/ports"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

func openHost(opts Options, env transport.Env) (transport.Endpoint, error) {
	e, err := open(host{}, verbs.SOName, opts, env)
	if err != nil {
		return nil, err
	}
	return e, nil
}

// host is the machine that this process runs on.
type host struct{}

func (host) tree() fs.FS                         { return os.DirFS("/") }
func (host) adapters() []string                  { return rdmamap.GetRdmaDeviceList() }
func (host) portNumbers(adapter string) []string { return rdmamap.GetPorts(adapter) }

func (host) complete(p *ports.Port) (subnets []netip.Prefix) {
	p.Problem = checkDeviceNode(p.Adapter)
	if p.Problem != nil || p.Netdev == "" {
		return nil
	}
	link, err := netlink.LinkByName(p.Netdev)
	if err != nil {
		return nil // the port's state and the first message decide
	}
	// A port may stay active for a while after its interface has gone down.
	if attrs := link.Attrs(); attrs.Flags&net.FlagUp == 0 || attrs.RawFlags&unix.IFF_LOWER_UP == 0 {
		p.Problem = fmt.Errorf("%w: its interface %s is down", ports.ErrDown, p.Netdev)
		return nil
	}
	addrs, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.IPNet.String()); err == nil {
			subnets = append(subnets, prefix)
		}
	}
	return subnets
}

func checkDeviceNode(adapter string) error {
	for _, node := range rdmamap.GetRdmaCharDevices(adapter) {
		if !strings.Contains(node, rdmamap.RdmaUverbsFilxPrefix) {
			continue
		}
		if err := unix.Access(node, unix.R_OK|unix.W_OK); err != nil {
			return fmt.Errorf("%s: %w; a container needs --device /dev/infiniband", node, err)
		}
		return nil
	}
	return fmt.Errorf("%s has no verbs device node: load the ib_uverbs module", adapter)
}

func (host) explain(err error) error {
	// Asking a kernel that has no RDMA would make it try to load the modules.
	if _, statErr := os.Stat(rdmamap.RdmaClassDir); statErr != nil {
		return err
	}
	if mode, _ := netlink.RdmaSystemGetNetnsMode(); mode == "exclusive" {
		return fmt.Errorf("%w; adapters belong to one network namespace each here: move one with `rdma dev set DEV netns NAME`", err)
	}
	return err
}

// portCounters reads both of a port's sets of counters; some drivers have one.
func portCounters(adapter string, port int) map[string]uint64 {
	standard, _ := rdmamap.GetRdmaSysfsStats(adapter, port)
	vendor, _ := rdmamap.GetRdmaSysfsHwStats(adapter, port)
	counters := map[string]uint64{}
	for _, entry := range append(standard, vendor...) {
		counters[entry.Name] = entry.Value
	}
	delete(counters, "lifespan") // a setting among the counters
	return counters
}
