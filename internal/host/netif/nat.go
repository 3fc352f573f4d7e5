package netif

import (
	"net/netip"
	"os"
	"sync"

	"github.com/weftccl/weft/internal/host/bootid"
)

// outside maps an address of this host to the one that a NAT shows in its place.
// Only a rendezvous can learn that, and it holds for all that the process opens.
var outside sync.Map

// NoteOutside records that other hosts see the address inside as seen.
func NoteOutside(inside, seen netip.Addr) { outside.Store(inside, seen) }

// Outside returns what NoteOutside recorded, or the zero address.
func Outside(inside netip.Addr) netip.Addr {
	stored, _ := outside.Load(inside)
	seen, _ := stored.(netip.Addr)
	return seen
}

// NATRemedy says how hosts behind address translation can reach each other.
const NATRemedy = "give containers the host network (docker run --network host) or an overlay, " +
	"or set WEFT_PORT_RANGE and forward those ports unchanged"

// Stack names this process's network stack, which addresses do not: two containers
// often have the same. It is empty where the system does not tell.
var Stack = sync.OnceValue(func() string {
	boot := bootid.Read()
	namespace, err := os.Readlink("/proc/self/ns/net")
	if boot == "" || err != nil {
		return ""
	}
	return boot + " " + namespace
})
