package mesh

import (
	"net/netip"
	"slices"

	"github.com/weftccl/weft/internal/base/wire"
)

// Peer is one rank's entry in the table.
type Peer struct {
	Host    string
	Addrs   []netip.AddrPort
	Info    []byte
	Process []byte // from ThisProcess
}

// Table lists every rank of the job. It is the only thing that a rank stores
// for all of them, so it stays in its wire form.
type Table struct {
	data    []byte
	hosts   []uint32 // where in data each distinct host name starts
	entries []uint32 // where in data each rank starts
}

// EncodeTable returns what ParseTable reads.
func EncodeTable(peers []Peer) []byte {
	index := map[string]int{}
	var hosts, entries wire.Message
	for _, p := range peers {
		if _, ok := index[p.Host]; !ok {
			index[p.Host] = len(index)
			hosts = hosts.Text(p.Host)
		}
		entries = AppendAddrs(entries.Int(index[p.Host]).Bytes(p.Info).Bytes(p.Process), p.Addrs)
	}
	return slices.Concat(wire.Message{}.Int(len(index)), hosts.Int(len(peers)), entries)
}

// ParseTable checks data, and keeps it.
func ParseTable(data []byte) (*Table, error) {
	r := wire.Read(data)
	offset := func() uint32 { return uint32(len(data) - len(r.Rest())) }
	t := &Table{data: data, hosts: make([]uint32, r.Count())}
	for i := range t.hosts {
		t.hosts[i] = offset()
		r.Bytes()
	}
	t.entries = make([]uint32, r.Count())
	for i := range t.entries {
		t.entries[i] = offset()
		r.Below(len(t.hosts))
		r.Bytes()
		r.Bytes()
		for range r.Below(MaxAddrs + 1) {
			readAddr(r)
		}
	}
	if err := r.Err(); err != nil {
		return nil, err
	}
	return t, nil
}

// Len returns the number of ranks.
func (t *Table) Len() int { return len(t.entries) }

type entry struct {
	host                 int
	info, process, addrs []byte
}

func (t *Table) entry(rank int) entry {
	r := wire.Read(t.data[t.entries[rank]:])
	return entry{r.Below(len(t.hosts)), r.Bytes(), r.Bytes(), r.Rest()}
}

// Host returns the name of a rank's host.
func (t *Table) Host(rank int) string { return wire.Read(t.data[t.hosts[t.entry(rank).host]:]).Text() }

// SameHost reports whether two ranks gave the same host name.
func (t *Table) SameHost(a, b int) bool { return t.entry(a).host == t.entry(b).host }

// Info returns what a rank said about itself. The caller must not change it.
func (t *Table) Info(rank int) []byte { return t.entry(rank).info }

// Addrs returns where a rank listens.
func (t *Table) Addrs(rank int) []netip.AddrPort { return ReadAddrs(wire.Read(t.entry(rank).addrs)) }

// AppendAddrs appends up to MaxAddrs addresses, less their zones, which mean
// nothing on another host.
func AppendAddrs(m wire.Message, addrs []netip.AddrPort) wire.Message {
	m = m.Int(len(addrs))
	for _, a := range addrs {
		m = m.Bytes(a.Addr().AsSlice()).Int(int(a.Port()))
	}
	return m
}

// ReadAddrs undoes AppendAddrs.
func ReadAddrs(r *wire.Reader) []netip.AddrPort {
	addrs := make([]netip.AddrPort, r.Below(MaxAddrs+1))
	for i := range addrs {
		addrs[i] = readAddr(r)
	}
	return addrs
}

func readAddr(r *wire.Reader) netip.AddrPort {
	addr, ok := netip.AddrFromSlice(r.Bytes())
	if !ok {
		r.Reject()
	}
	return netip.AddrPortFrom(addr, uint16(r.Below(1<<16)))
}
