package socket

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
)

// maxSideMessage bounds what is read from the side stream.
const maxSideMessage = 64 << 10

// offer is what each end tells the other over the side stream.
type offer struct {
	NICs      []nic
	Streams   int
	Coalesces bool // it has TCP_QUICKACK; see coalesce.go
}

// nic is an interface that a rank listens on.
type nic struct {
	Name  string
	GBs   float64
	Near  bool
	Addrs []address

	index int // the kernel's; known only for this end's
}

type address struct {
	At   netip.AddrPort
	Bits int // the subnet's prefix length

	// Where NICs share a subnet, the kernel routes all of it through one. Pinned
	// is then a second port, whose streams keep to this NIC. Whether packets
	// also arrive by it is up to ARP, so the first port stays as a fall-back.
	Pinned uint16
}

func (a address) subnet() netip.Prefix { return netip.PrefixFrom(a.At.Addr(), a.Bits) }

func (o *offer) check() error {
	if len(o.NICs) > maxNICs || o.Streams < 0 || o.Streams > maxRailStreams {
		return protocolError("it offered %d interfaces and %d streams", len(o.NICs), o.Streams)
	}
	const slowest, fastest = 1e-9, 1e9
	for _, n := range o.NICs {
		if n.GBs < slowest || n.GBs > fastest || len(n.Addrs) == 0 || len(n.Addrs) > maxAddrs {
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

func writeSide(w io.Writer, message any) error {
	body, err := json.Marshal(message)
	if err == nil {
		_, err = w.Write(append(order.AppendUint32(nil, uint32(len(body))), body...))
	}
	if err != nil {
		return fmt.Errorf("writing to the peer: %w", err)
	}
	return nil
}

func readSide(r io.Reader, message any) error {
	var length [4]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return fmt.Errorf("waiting for the peer: %w", err)
	}
	n := order.Uint32(length[:])
	if n > maxSideMessage {
		return protocolError("a greeting of %d bytes", n)
	}
	body := make([]byte, n)
	if _, err := io.ReadFull(r, body); err != nil {
		return fmt.Errorf("waiting for the peer: %w", err)
	}
	if err := json.Unmarshal(body, message); err != nil {
		return protocolError("a garbled greeting: %v", err)
	}
	return nil
}
