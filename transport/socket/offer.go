package socket

import (
	"net/netip"
	"slices"

	"github.com/weftccl/weft/transport"
)

// maxSideMessage bounds what is read from the side stream.
const maxSideMessage = 64 << 10

// offer is what each end tells the other over the side stream.
type offer struct {
	NICs       []nic
	Stack      string // from netif.Stack
	Streams    int
	Workers    int
	Encrypt    transport.Encryption
	Coalesces  bool // it has TCP_QUICKACK; see coalesce.go
	CloseFlags bool // it offers them; see closeflag.go
}

// nic is an interface that a rank listens on.
type nic struct {
	Name  string
	GBs   float64
	Near  bool
	Addrs []address

	// Standby, from 1, orders the NICs that are only for peers that no other reaches.
	Standby int

	index int // the kernel's; known only for this end's
}

type address struct {
	At   netip.AddrPort
	Bits int // the subnet's prefix length

	// Where NICs share a subnet, the kernel routes all of it through one. Pinned
	// is then a second port, whose streams keep to this NIC. Whether packets
	// also arrive by it is up to ARP, so the first port stays as a fall-back.
	Pinned uint16

	// Outside is what a NAT shows in place of the address, and may forward the port from.
	Outside netip.Addr `json:",omitzero"`
}

func (a address) subnet() netip.Prefix { return netip.PrefixFrom(a.At.Addr(), a.Bits) }

// behindNAT reports whether the peer may have no way to dial this end.
func (o *offer) behindNAT() bool {
	return slices.ContainsFunc(o.NICs, func(n nic) bool {
		return slices.ContainsFunc(n.Addrs, func(a address) bool { return a.Outside.IsValid() })
	})
}

func (o *offer) check() error {
	if len(o.NICs) > maxNICs || o.Streams < 0 || o.Streams > maxRailStreams {
		return protocolError("it offered %d interfaces and %d streams", len(o.NICs), o.Streams)
	}
	if o.Workers < 0 || o.Workers > transport.MaxWorkers {
		return protocolError("it offered %d workers", o.Workers)
	}
	const slowest, fastest = 1e-9, 1e9
	for _, n := range o.NICs {
		if n.GBs < slowest || n.GBs > fastest || len(n.Addrs) == 0 || len(n.Addrs) > maxAddrs || n.Standby < 0 || n.Standby > maxNICs {
			return protocolError("it offered %q with %g GB/s and %d addresses", n.Name, n.GBs, len(n.Addrs))
		}
		for _, a := range n.Addrs {
			if !a.subnet().IsValid() || a.At.Port() == 0 || a.At.Addr().IsUnspecified() {
				return protocolError("it offered the address %s/%d", a.At, a.Bits)
			}
		}
	}
	return nil
}
