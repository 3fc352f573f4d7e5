// Package ports judges RDMA ports from a sysfs tree: which can carry traffic,
// how fast they are, and which of their addresses to use.
package ports

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weftccl/weft/internal/host/namefilter"
)

const (
	adaptersDir = "sys/class/infiniband"
	netDir      = "sys/class/net"
)

// ErrDown marks a port that may come up.
var ErrDown = errors.New("the port is not active")

// Port is what sysfs says about one port.
type Port struct {
	Adapter  string
	Number   int
	PCIPath  string // from the root of the tree, with a leading slash
	Ethernet bool   // RoCE; the link layer decides, never the LID
	Netdev   string
	Bonded   bool
	Cabled   bool // its physical link is up, as it is while it waits for a subnet manager
	Named    bool // an entry of the HCA filter selects it
	Speed    Speed
	GIDs     []GID // the best of each family and RoCE version, best first
	Problem  error // why the port cannot be used
}

func (p *Port) String() string { return fmt.Sprintf("%s:%d", p.Adapter, p.Number) }

// LinkLayer names the kind of fabric.
func (p *Port) LinkLayer() string {
	if p.Ethernet {
		return "RoCE"
	}
	return "InfiniBand"
}

func (p *Port) dir() string {
	return path.Join(adaptersDir, p.Adapter, "ports", strconv.Itoa(p.Number))
}

// Adapters lists the adapters in a tree whose root holds sys/.
func Adapters(root fs.FS) []string { return list(root, adaptersDir) }

// Numbers lists the ports of an adapter, as their folders are named.
func Numbers(root fs.FS, adapter string) []string {
	return list(root, path.Join(adaptersDir, adapter, "ports"))
}

// Read judges one port.
func Read(root fs.FS, adapter string, number int, rule GIDRule) Port {
	p := Port{Adapter: adapter, Number: number}
	layer := text(root, p.dir(), "link_layer")
	p.Ethernet = strings.EqualFold(layer, "Ethernet")
	var gidErr error
	p.GIDs, gidErr = chooseGIDs(root, p.dir(), p.Ethernet, rule)
	p.Netdev = p.findNetdev(root)
	p.Speed = parseRate(text(root, p.dir(), "rate"))
	p.sizeBond(root)
	p.PCIPath = p.findPCI(root)
	p.Cabled = strings.HasSuffix(text(root, p.dir(), "phys_state"), "LinkUp")

	state := text(root, p.dir(), "state")
	if _, name, ok := strings.Cut(state, ":"); ok {
		state = strings.TrimSpace(name)
	}
	active, known := strings.EqualFold(state, "ACTIVE"), p.Ethernet || strings.EqualFold(layer, "InfiniBand")
	switch {
	case strings.Contains(text(root, adaptersDir, adapter, "node_type"), "RNIC"):
		p.Problem = errors.New("iWARP adapters are not supported")
	case !active && (known || layer == ""):
		p.Problem = fmt.Errorf("%w (%s)", ErrDown, cmp.Or(state, "state unknown"))
	case !known:
		p.Problem = fmt.Errorf("the link layer %q is neither InfiniBand nor Ethernet", layer)
	default:
		p.Problem = gidErr
	}
	return p
}

// Sort orders ports by PCI address and then by name, mlx5_2 before mlx5_10.
// Hosts of one make then list their rails alike.
func Sort(all []Port) {
	stem := func(name string) string { return strings.TrimRight(name, "0123456789") }
	slices.SortFunc(all, func(a, b Port) int {
		return cmp.Or(
			cmp.Compare(path.Base(a.PCIPath), path.Base(b.PCIPath)),
			cmp.Compare(stem(a.Adapter), stem(b.Adapter)),
			cmp.Compare(len(a.Adapter), len(b.Adapter)),
			cmp.Compare(a.Adapter, b.Adapter),
			cmp.Compare(a.Number, b.Number))
	})
}

// ParseFilter reads NCCL_IB_HCA. A port that is no number would select them all.
func ParseFilter(spec string) (namefilter.Filter, error) {
	filter := namefilter.Parse(spec)
	for _, e := range filter.Entries {
		if !namefilter.WellFormed(e.Text) {
			return filter, fmt.Errorf("%q is not an adapter or adapter:port, such as mlx5_0:1", e.Text)
		}
	}
	return filter, nil
}

func (p *Port) findNetdev(root fs.FS) string {
	if !p.Ethernet {
		return ""
	}
	for _, gid := range p.GIDs {
		if name := text(root, p.dir(), "gid_attrs/ndevs", strconv.Itoa(gid.Index)); name != "" {
			return name
		}
	}
	if names := list(root, path.Join(adaptersDir, p.Adapter, "device/net")); p.Number >= 1 && p.Number <= len(names) {
		return names[p.Number-1]
	}
	return ""
}

var pciAddress = regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// findPCI falls back on the netdev, since Soft-RoCE has no function of its own.
func (p *Port) findPCI(root fs.FS) string {
	owners := []string{path.Join(adaptersDir, p.Adapter)}
	if p.Netdev != "" {
		owners = append(owners, path.Join(netDir, p.Netdev))
	}
	for _, owner := range owners {
		for dir := follow(root, follow(root, owner)+"/device"); dir != "." && dir != "/"; dir = path.Dir(dir) {
			if pciAddress.MatchString(path.Base(dir)) {
				return "/" + dir
			}
		}
	}
	return ""
}

// follow resolves name if it is a symbolic link.
func follow(root fs.FS, name string) string {
	target, err := fs.ReadLink(root, name)
	switch {
	case err != nil:
		return name
	case path.IsAbs(target):
		return path.Clean(target[1:])
	}
	return path.Join(path.Dir(name), target)
}

// text reads a small attribute. One that is missing or unreadable is empty.
func text(root fs.FS, elem ...string) string {
	f, err := root.Open(path.Join(elem...))
	if err != nil {
		return ""
	}
	defer f.Close()
	data, _ := io.ReadAll(io.LimitReader(f, 4096))
	return strings.TrimSpace(string(data))
}

func list(root fs.FS, dir string) []string {
	entries, _ := fs.ReadDir(root, dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}
