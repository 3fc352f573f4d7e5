package plan

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weftccl/weft/internal/sched"
)

// Fabric is the network above the hosts. Labels or a measurement fill it in, the
// same on every rank. The zero value is one switch that is as fast as the ports.
type Fabric struct {
	// Hosts is by RankInfo.Host. Any may be left out.
	Hosts map[uint64]FabricHost

	// Uplinks holds what is known of the link out of each group of hosts, by the
	// group's location, such as "hall" or "hall.rack3".
	Uplinks map[string]Rate
}

// FabricHost is one host's place in the network.
type FabricHost struct {
	// Location names the groups that it is in, as a dotted path, widest first.
	Location string

	// Rate is that of all its ports together, to a host of its own group. Its MBs
	// replaces what they claim. Round it, so that hosts which are alike are equal.
	Rate
}

// Rate is the speed of a link. A field that is zero is unknown.
type Rate struct {
	MBs     uint32        // each way
	Latency time.Duration // one way
}

const (
	maxLocation = 200 // bytes
	maxLevels   = 8
)

// CleanLocation returns a location without spaces around its parts, empty parts or capitals.
func CleanLocation(location string) (string, error) {
	parts := strings.Split(strings.ToLower(location), ".")
	for i := range parts {
		parts[i] = strings.TrimSpace(parts[i])
	}
	parts = slices.DeleteFunc(parts, func(part string) bool { return part == "" })
	location = strings.Join(parts, ".")
	if len(parts) > maxLevels || len(location) > maxLocation {
		return "", fmt.Errorf("want a dotted path of up to %d parts and %d bytes, widest first, such as hall.rack3", maxLevels, maxLocation)
	}
	return location, nil
}

// levels gives each host its group at each level of the network, and returns the
// worst link of each level. Groups are numbered as they are met. A level is left out
// if it parts the hosts no further, or leaves each alone and has no known link.
func (f Fabric) levels(hosts []host) (levels []sched.Link) {
	before := 1
	for depth := 1; depth <= maxLevels && before < len(hosts); depth++ {
		var uplink Rate
		numbers := map[string]int{}
		for _, h := range hosts {
			name := firstParts(f.Hosts[h.id].Location, depth)
			if _, known := numbers[name]; !known {
				numbers[name] = len(numbers)
				uplink = uplink.worse(f.Uplinks[name])
			}
		}
		if len(numbers) == before || len(numbers) == len(hosts) && uplink == (Rate{}) {
			continue
		}
		before = len(numbers)
		levels = append(levels, sched.Link{MBs: int64(uplink.MBs), HopNs: int64(uplink.Latency)})
		for i := range hosts {
			h := &hosts[i]
			h.Location = append(h.Location, numbers[firstParts(f.Hosts[h.id].Location, depth)])
		}
	}
	return levels
}

func firstParts(location string, parts int) string {
	for i, c := range location {
		if c != '.' {
			continue
		}
		parts--
		if parts == 0 {
			return location[:i]
		}
	}
	return location
}

// worse combines the worse figures of two links, of those that are known.
func (r Rate) worse(other Rate) Rate {
	if r.MBs == 0 || other.MBs != 0 && other.MBs < r.MBs {
		r.MBs = other.MBs
	}
	r.Latency = max(r.Latency, other.Latency)
	return r
}
