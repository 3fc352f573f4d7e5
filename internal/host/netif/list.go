package netif

import (
	"net"
	"net/netip"
	"slices"
)

// listPortably is what the standard library knows: no speeds and no devices.
func listPortably(toward netip.Addr) ([]Interface, error) {
	found, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	source := Source(toward)
	all := make([]Interface, len(found))
	for i, nif := range found {
		f := &all[i]
		*f = newInterface(nif.Name, nif.Index, nif.Flags)
		addrs, _ := nif.Addrs() // one that has just gone has no address
		for _, addr := range addrs {
			if ipnet, ok := addr.(*net.IPNet); ok {
				f.addAddr(ipnet)
			}
		}
		f.noteSource(source)
		f.tunnel = nif.Flags&net.FlagPointToPoint != 0
	}
	return all, nil
}

func newInterface(name string, index int, flags net.Flags) Interface {
	return Interface{
		Name:     name,
		Index:    index,
		Loopback: flags&net.FlagLoopback != 0,
		up:       flags&net.FlagUp != 0,
		carrier:  flags&(net.FlagRunning|net.FlagLoopback) != 0,
	}
}

func (f *Interface) addAddr(ipnet *net.IPNet) {
	addr, ok := netip.AddrFromSlice(ipnet.IP)
	if !ok {
		return
	}
	addr = addr.Unmap()
	ones, bits := ipnet.Mask.Size()
	f.Addrs = append(f.Addrs, netip.PrefixFrom(addr, ones-bits+addr.BitLen()))
}

// noteSource sets Routes if addr is one of the interface's own addresses.
func (f *Interface) noteSource(addr netip.Addr) {
	zone := addr.Zone()
	addr = addr.WithZone("").Unmap()
	if (zone == "" || zone == f.Name) && slices.ContainsFunc(f.Addrs, func(p netip.Prefix) bool { return p.Addr() == addr }) {
		f.Routes, f.source = true, addr
	}
}

// Source returns the address that this host would send from to reach toward,
// or the zero address if it has no route. No packet is sent.
func Source(toward netip.Addr) netip.Addr {
	if !toward.IsValid() {
		return netip.Addr{}
	}
	const anyPort = 9
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(toward, anyPort)))
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = conn.Close() }()
	local, _ := conn.LocalAddr().(*net.UDPAddr)
	return local.AddrPort().Addr().Unmap()
}
