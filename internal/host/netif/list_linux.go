package netif

import (
	"math"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func list(toward netip.Addr) ([]Interface, error) {
	links, linkErr := netlink.LinkList()
	addrs, addrErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if linkErr != nil || addrErr != nil {
		// Some sandboxes implement only part of netlink.
		return listPortably(toward)
	}
	source := Source(toward)
	all := make([]Interface, len(links))
	for i, link := range links {
		attrs := link.Attrs()
		f := &all[i]
		*f = newInterface(attrs.Name, attrs.Index, attrs.Flags)
		// The running flag trails the carrier by up to a second.
		f.carrier = f.carrier || attrs.RawFlags&unix.IFF_LOWER_UP != 0
		for _, addr := range addrs {
			if addr.LinkIndex == f.Index && addr.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0 {
				f.addAddr(addr.IPNet)
			}
		}
		f.noteSource(source)
		f.unwired = link.Type() == "dummy"
		f.port = attrs.MasterIndex != 0
		if len(f.Addrs) > 0 {
			f.tunnel = isTunnel(link, links, maxStacking)
			f.Mbps = linkSpeed(f.Name)
			f.PCIPath = pciPath(f.Name, attrs.HardwareAddr.String())
		}
	}
	return all, nil
}

// tunnelKinds are the drivers that wrap packets, or hand them to a program.
var tunnelKinds = []string{
	"tun", "tuntap", "wireguard", "ovpn", "ovpn-dco", "ppp", "vxlan", "geneve", "bareudp",
	"gre", "gretap", "ip6gre", "ip6gretap", "ipip", "sit", "ip6tnl", "vti", "vti6", "xfrm",
}

const maxStacking = 4

// isTunnel also holds for a bridge, bond or VLAN that has only tunnels under it.
func isTunnel(link netlink.Link, all []netlink.Link, depth int) bool {
	attrs := link.Attrs()
	if slices.Contains(tunnelKinds, link.Type()) || attrs.Flags&net.FlagPointToPoint != 0 && len(attrs.HardwareAddr) == 0 {
		return true
	}
	found := false
	for _, lower := range all {
		parent := lower.Attrs().Index == attrs.ParentIndex && attrs.NetNsID < 0 && link.Type() != "veth"
		if parent || lower.Attrs().MasterIndex == attrs.Index {
			if depth == 0 || !isTunnel(lower, all, depth-1) {
				return false
			}
			found = true
		}
	}
	return found
}

// linkSpeed returns Mbit/s, or 0. It asks the driver, because sysfs may show
// another network namespace.
func linkSpeed(name string) int {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()

	// struct ethtool_cmd and struct ifreq.
	settings := struct {
		cmd       uint32
		_         [8]byte
		speedLow  uint16
		_         [14]byte
		speedHigh uint16
		_         [14]byte
	}{cmd: unix.ETHTOOL_GSET}
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(&settings)}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	speed := int(settings.speedHigh)<<16 | int(settings.speedLow)
	if errno != 0 || speed > math.MaxInt32 {
		return 0
	}
	return speed
}

var pciFunction = regexp.MustCompile(`^.*/[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]/`)

// pciPath trusts sysfs only if its entry has the interface's hardware address.
func pciPath(name, hardwareAddr string) string {
	dir, err := filepath.EvalSymlinks(filepath.Join("/sys/class/net", name))
	if err != nil {
		return ""
	}
	listed, err := os.ReadFile(filepath.Join(dir, "address"))
	if err != nil || strings.TrimSpace(string(listed)) != hardwareAddr {
		return ""
	}
	return strings.TrimSuffix(pciFunction.FindString(dir), "/")
}

// Egress returns the index of the interface that packets from one of this
// host's addresses leave by, on their way to another address.
func Egress(from, to netip.Addr) (index int, ok bool) {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice()})
	if err != nil || len(routes) == 0 {
		return 0, false
	}
	return routes[0].LinkIndex, true
}
