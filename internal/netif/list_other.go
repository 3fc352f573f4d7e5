//go:build !linux

package netif

import "net/netip"

func list(toward netip.Addr) ([]Interface, error) { return listPortably(toward) }
