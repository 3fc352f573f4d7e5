package ports

import (
	"io/fs"
	"path"
	"regexp"
	"strconv"
	"strings"
)

// Speed is a port's own speed and where the figure came from.
type Speed struct {
	Mbps   uint64
	Source string
}

// Assumed stands in for a speed that nothing reports.
var Assumed = Speed{10_000, "default"}

// maxMbps is far above any port; a reading past it is garbage.
const maxMbps = 100_000_000

// GBs is the speed in GB/s.
func (s Speed) GBs() float64 { return float64(s.Mbps) / 8000 }

const (
	codeNDR    = 128
	sourceRate = "sysfs rate"
	sourceBond = "bond"
)

// A port's speed is that of one physical link times its width, each by its code.
var (
	linkMbps = map[uint32]uint64{
		1: 2500, 2: 5000, 4: 10_000, 8: 10_000, 16: 14_000, 32: 25_000, 64: 50_000, codeNDR: 100_000, 256: 200_000,
	}
	widths = map[uint8]uint64{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
)

// Reading is what libibverbs says about a port's speed. Zero means no answer.
type Reading struct {
	PortMbps     uint64 // ibv_query_port_speed
	SpeedEx      uint32
	Speed, Width uint8
}

// Refine prefers what the library says to s, which came from sysfs.
func (s Speed) Refine(r Reading) Speed {
	if r.PortMbps > 0 && r.PortMbps <= maxMbps {
		return Speed{r.PortMbps, "ibv_query_port_speed"}
	}
	code, source := r.SpeedEx, "active_speed_ex"
	if code == 0 {
		code, source = uint32(r.Speed), "active_speed"
	}
	mbps := linkMbps[code] * widths[r.Width]
	// The 8-bit field stops at NDR, and neither field counts a bond's members.
	capped := r.SpeedEx == 0 && code == codeNDR
	if mbps == 0 || (capped || s.Source == sourceBond) && s.Mbps > mbps {
		return s
	}
	return Speed{mbps, source}
}

var rateText = regexp.MustCompile(`^(\d+(?:\.\d+)?)\s*Gb/s`)

// parseRate reads such text as "2.5 Gb/sec (1X SDR)".
func parseRate(rate string) Speed {
	if m := rateText.FindStringSubmatch(rate); m != nil {
		if gbps, err := strconv.ParseFloat(m[1], 64); err == nil && gbps*1000 >= 1 && gbps*1000 <= maxMbps {
			return Speed{uint64(gbps * 1000), sourceRate}
		}
	}
	return Assumed
}

// sizeBond gives a bonded port the speed of the whole bond. Its rate file often
// shows that of one member.
func (p *Port) sizeBond(root fs.FS) {
	p.Bonded = strings.Contains(p.Adapter, "_bond_")
	if p.Netdev == "" {
		return
	}
	bond := path.Join(netDir, p.Netdev)
	if master := path.Join(bond, "master"); p.Bonded && text(root, master, "bonding/slaves") != "" {
		bond = master
	}
	members := strings.Fields(text(root, bond, "bonding/slaves"))
	p.Bonded = p.Bonded || len(members) > 1
	if !p.Bonded {
		return
	}
	total := netdevMbps(root, bond)
	if total == 0 && !strings.Contains(text(root, bond, "bonding/mode"), "active-backup") {
		for _, member := range members {
			total += netdevMbps(root, path.Join(netDir, member))
		}
	}
	if total > 0 && (total >= p.Speed.Mbps || p.Speed == Assumed) {
		p.Speed = Speed{total, sourceBond}
	}
}

// netdevMbps is 0 for the values by which drivers say "unknown".
func netdevMbps(root fs.FS, dir string) uint64 {
	mbps, err := strconv.ParseUint(text(root, dir, "speed"), 10, 64)
	if err != nil || mbps == 65535 || mbps > maxMbps {
		return 0
	}
	return mbps
}
