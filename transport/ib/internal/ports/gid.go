package ports

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
)

// GID is an entry of a port's address table.
type GID struct {
	Index int
	Addr  netip.Addr // IPv4 addresses stay mapped; invalid if sysfs has no table
	V2    bool       // RoCE v2
}

// GIDRule says which GID a RoCE port should use. The zero value takes a
// routable RoCE v2 address, IPv4 before IPv6.
type GIDRule struct {
	Index      *int
	Range      netip.Prefix
	PreferIPv6 bool
	PreferV1   bool
}

// ErrRuleUnmet marks a port that has GIDs, but none that the rule admits.
var ErrRuleUnmet = errors.New("no such GID")

// MaxGIDIndex is the most that a queue pair's 8-bit field holds.
const MaxGIDIndex = 255

// RoutableLID is the LID, kept in an InfiniBand GID, that other subnets use.
func RoutableLID(gid netip.Addr) uint16 {
	b := gid.As16()
	return uint16(b[4])<<8 | uint16(b[5])
}

func chooseGIDs(root fs.FS, dir string, ethernet bool, rule GIDRule) ([]GID, error) {
	if !ethernet {
		if gid, ok := readGID(root, dir, 1, false); ok && RoutableLID(gid.Addr) != 0 {
			return []GID{gid}, nil
		}
		gid, _ := readGID(root, dir, 0, false)
		return []GID{gid}, nil
	}
	slots := list(root, path.Join(dir, "gids"))
	if len(slots) == 0 { // a trimmed snapshot, or a sandbox
		return []GID{{Index: *cmp.Or(rule.Index, new(0)), V2: !rule.PreferV1}}, nil
	}
	var table []GID
	for index, last := 0, MaxGIDIndex; index <= last; index++ {
		if _, listed := slices.BinarySearch(slots, strconv.Itoa(index)); !listed {
			continue
		}
		gid, ok := readGID(root, dir, index, true)
		if !ok {
			continue
		}
		table = append(table, gid)
		// Each slot is a file, and nearly all are empty. After the ideal GID,
		// look only a little further, for the same interface's other family.
		if rule.admits(gid) && (rule.Index != nil || rule.penalty(gid) == 0) {
			last = min(last, index+16)
		}
	}
	if len(table) == 0 {
		return nil, errors.New("the port has no GID in this network namespace: give its interface an address")
	}
	return rule.choose(table)
}

// readGID reports a hole in the table, of which containers have many, as !ok.
func readGID(root fs.FS, dir string, index int, typed bool) (_ GID, ok bool) {
	slot := strconv.Itoa(index)
	addr, err := netip.ParseAddr(text(root, dir, "gids", slot))
	if err != nil || addr.IsUnspecified() || addr == netip.MustParseAddr("fe80::") {
		return GID{Index: index}, false
	}
	gid := GID{Index: index, Addr: netip.AddrFrom16(addr.As16())}
	if !typed {
		return gid, true
	}
	kind := text(root, dir, "gid_attrs/types", slot)
	gid.V2 = strings.HasSuffix(kind, "v2")
	return gid, kind != "" || len(list(root, path.Join(dir, "gid_attrs/types"))) == 0
}

func (r GIDRule) choose(table []GID) ([]GID, error) {
	slices.SortFunc(table, func(a, b GID) int {
		return cmp.Or(cmp.Compare(r.penalty(a), r.penalty(b)), cmp.Compare(a.Index, b.Index))
	})
	var chosen []GID
	for _, gid := range table {
		if r.admits(gid) && !slices.ContainsFunc(chosen, gid.SameKind) {
			chosen = append(chosen, gid)
		}
	}
	if chosen == nil {
		var have []string
		for _, gid := range table {
			have = append(have, fmt.Sprintf("%d (%s)", gid.Index, gid.Addr.Unmap()))
		}
		return nil, fmt.Errorf("%w: the port has %s", ErrRuleUnmet, strings.Join(have, ", "))
	}
	return chosen, nil
}

func (r GIDRule) admits(gid GID) bool {
	if r.Index != nil {
		return gid.Index == *r.Index
	}
	return !r.Range.IsValid() || r.Range.Contains(gid.Addr.Unmap())
}

func (r GIDRule) penalty(gid GID) (n int) {
	if gid.Addr.Unmap().IsLinkLocalUnicast() {
		n += 4
	}
	if gid.V2 == r.PreferV1 {
		n += 2
	}
	if gid.Addr.Is4In6() == r.PreferIPv6 {
		n++
	}
	return n
}

// SameKind says that RoCE packets can pass between the two addresses.
func (g GID) SameKind(other GID) bool {
	return g.V2 == other.V2 && g.Addr.Is4In6() == other.Addr.Is4In6()
}
