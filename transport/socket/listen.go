package socket

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

// openNICs listens on the chosen interfaces and has them placed in the topology.
func (e *endpoint) openNICs(ctx context.Context, found []netif.Interface, ports netif.PortRange, place func([]transport.Device)) error {
	var used, standby, unused []transport.Device
	var failure error
	for _, f := range found {
		gbs := float64(f.Mbps) / 8000
		d := transport.Device{Name: f.Name, PCIPath: f.PCIPath, GBs: gbs, Assumed: f.Assumed, Reason: f.Reason}
		if (f.Used || f.Standby) && len(e.nics) == maxNICs {
			f.Used, f.Standby = false, false
			d.Reason = fmt.Sprintf("%d better interfaces are in use", maxNICs)
		}
		if !f.Used && (!f.Standby || len(used) == 0) {
			unused = append(unused, d)
			continue
		}
		addrs, err := e.listen(ctx, &f, found, ports)
		if errs.IsSetting(err) && f.Used {
			return err
		}
		if len(addrs) == 0 {
			failure = err
			d.Reason = err.Error()
			unused = append(unused, d)
			continue
		}
		if f.Standby {
			standby = append(standby, d)
			e.nics = append(e.nics, nic{Name: f.Name, GBs: gbs, Addrs: addrs, Standby: len(standby), index: f.Index})
			continue
		}
		d.Used, d.Near = true, true
		d.PathGBs = gbs
		d.Details = map[string]any{"address": addrs[0].At.Addr().String()}
		used = append(used, d)
		e.nics = append(e.nics, nic{Name: f.Name, Addrs: addrs, index: f.Index})
	}
	if len(used) == 0 {
		return withRemedy(failure)
	}
	if place != nil {
		place(used)
	}
	for i, d := range used {
		e.nics[i].GBs = d.PathGBs
		if d.PathGBs <= 0 {
			e.nics[i].GBs = d.GBs
		}
	}
	e.devices = slices.Concat(used, standby, unused)
	return nil
}

// listen returns the addresses that it could listen on, and the last failure.
func (e *endpoint) listen(ctx context.Context, f *netif.Interface, all []netif.Interface, ports netif.PortRange) (addrs []address, failure error) {
	for i, prefix := range f.Addrs {
		if f.Loopback && len(addrs) > 0 || !addsSubnet(addrs, prefix) {
			continue
		}
		l, err := netif.Listen(ctx, f.Addr(i), ports)
		if err != nil {
			failure = err
			continue
		}
		a := address{At: netip.AddrPortFrom(prefix.Addr(), e.serve(l)), Bits: prefix.Bits()}
		if sharesSubnet(f, prefix, all) {
			a.Pinned = e.listenPinned(ctx, f.Addr(i), f.Name, ports)
		}
		addrs = append(addrs, a)
	}
	return addrs, failure
}

func (e *endpoint) serve(l net.Listener) (port uint16) {
	cfg := secure.ServerConfig{Lookup: e.lookup, Admit: e.admit, Dropped: e.dropped, Exhausted: e.exhausted}
	e.servers = append(e.servers, secure.Serve(l, cfg))
	return addrOf(l.Addr()).Port()
}

func sharesSubnet(f *netif.Interface, subnet netip.Prefix, all []netif.Interface) bool {
	return !subnet.Addr().IsLinkLocalUnicast() && slices.ContainsFunc(all, func(other netif.Interface) bool {
		return other.Name != f.Name && slices.ContainsFunc(other.Addrs, subnet.Overlaps)
	})
}

// listenPinned returns a port whose streams keep to the device, or 0.
func (e *endpoint) listenPinned(ctx context.Context, addr netip.Addr, device string, ports netif.PortRange) uint16 {
	l, err := netif.Listen(ctx, addr, ports)
	if err != nil {
		return 0
	}
	raw, err := l.SyscallConn()
	if err != nil || pinRaw(raw, device) != nil {
		_ = l.Close()
		return 0
	}
	return e.serve(l)
}

func pinRaw(raw syscall.RawConn, device string) (err error) {
	if failed := raw.Control(func(fd uintptr) { err = pin(int(fd), device) }); failed != nil {
		return failed
	}
	return err
}

// addsSubnet reports whether p is a new subnet, and leaves room for the other family.
func addsSubnet(have []address, p netip.Prefix) bool {
	sameFamily := 0
	for _, a := range have {
		if p.Contains(a.At.Addr()) {
			return false
		}
		if a.At.Addr().Is4() == p.Addr().Is4() {
			sameFamily++
		}
	}
	return sameFamily < maxAddrs/2
}

func addrOf(addr net.Addr) netip.AddrPort {
	tcpAddr, _ := addr.(*net.TCPAddr)
	return tcpAddr.AddrPort()
}
