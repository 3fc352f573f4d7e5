//go:build !linux

package netif

import "net/netip"

func list(toward netip.Addr) ([]Interface, error) { return listPortably(toward) }

// Egress returns the index of the interface that packets to an address leave
// by. Only Linux also routes by their source.
func Egress(_, to netip.Addr) (index int, ok bool) {
	all, _ := listPortably(to)
	for _, f := range all {
		if f.Routes {
			return f.Index, true
		}
	}
	return 0, false
}
