package netif

import "net/netip"

// Described is an interface of another machine, whose addresses are unknown.
type Described struct {
	Name string
	Down bool

	// ForContainers supposes that it has no address, unless Ifname is set.
	ForContainers bool
}

// ChooseAmong is Choose for another machine. It supposes that an interface
// has an address, and returns the verdicts in the order given, error or not.
func ChooseAmong(described []Described, ifname string) ([]Interface, error) {
	all := make([]Interface, len(described))
	for i, d := range described {
		all[i] = Interface{
			Name: d.Name, Index: i, Loopback: d.Name == "lo", up: !d.Down, carrier: true,
			Addrs: []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0)},
		}
		if d.ForContainers && ifname == "" {
			all[i].Addrs = nil
		}
	}
	_, err := choose(all, Options{Ifname: ifname})
	verdicts := make([]Interface, len(all))
	for _, f := range all {
		verdicts[f.Index] = f
	}
	return verdicts, err
}
