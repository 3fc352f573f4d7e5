//go:build linux

package ncclexport

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/weftccl/weft/internal/host/secure"
)

// HandleSize is the room that NCCL gives a listener to describe itself.
const HandleSize = 128

// A handle is the magic, a version, a count, the secret and the addresses.
const (
	handleMagic   = "weft"
	handleVersion = 3
	handleHeader  = len(handleMagic) + 2 + len(secure.Key{})
	addressSize   = 16 + 2
	maxAddresses  = (HandleSize - handleHeader) / addressSize
)

// A handle is what NCCL carries from the listener to the end that connects.
type handle struct {
	secret    secure.Key
	addresses []netip.AddrPort // best first
}

func (h handle) encode() (out [HandleSize]byte) {
	b := append([]byte(handleMagic), handleVersion, byte(len(h.addresses)))
	b = append(b, h.secret[:]...)
	for _, a := range h.addresses {
		ip := a.Addr().As16()
		b = binary.BigEndian.AppendUint16(append(b, ip[:]...), a.Port())
	}
	copy(out[:], b)
	return out
}

func parseHandle(b [HandleSize]byte) (handle, error) {
	version, count := b[len(handleMagic)], int(b[len(handleMagic)+1])
	switch {
	case string(b[:len(handleMagic)]) != handleMagic:
		return handle{}, errors.New("the peer does not use weft as its network; set NCCL_NET=weft on every rank")
	case version != handleVersion:
		return handle{}, fmt.Errorf("the peer's weft speaks version %d and this one %d; use one build on every rank", version, handleVersion)
	case count < 1 || count > maxAddresses:
		return handle{}, fmt.Errorf("the peer's handle is garbled: it claims %d addresses", count)
	}
	h := handle{secret: secure.Key(b[len(handleMagic)+2:])}
	for i := range count {
		a := b[handleHeader+i*addressSize:]
		h.addresses = append(h.addresses, netip.AddrPortFrom(netip.AddrFrom16([16]byte(a)).Unmap(), binary.BigEndian.Uint16(a[16:])))
	}
	return h, nil
}
