package netns

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// DelayedRail is Rail with every frame held for the given time, for kernels that
// have no netem. This process is its switch, so it is good for small messages only.
func (n *Net) DelayedRail(name string, delay time.Duration) {
	n.tb.Helper()
	n.relayedRail(name, 1500, delay, func(int, []byte) {})
}

// TappedRail is Rail with jumbo frames and this process as its switch. It gives
// tap the payload of each TCP segment, one at a time, with the index of the host that
// sent it. Tap may change it: the switch puts the checksum right, as faulty ones do.
func (n *Net) TappedRail(name string, tap func(from int, payload []byte)) {
	n.tb.Helper()
	var mu sync.Mutex
	n.relayedRail(name, 9000, 0, func(from int, frame []byte) {
		ip := frame[14:]
		if binary.BigEndian.Uint16(frame[12:]) != unix.ETH_P_IP || ip[9] != unix.IPPROTO_TCP {
			return
		}
		tcp := ip[4*(ip[0]&15) : binary.BigEndian.Uint16(ip[2:])]
		if payload := tcp[4*(tcp[12]>>4):]; len(payload) > 0 {
			mu.Lock()
			defer mu.Unlock()
			tap(from, payload)
			setChecksum(ip, tcp)
		}
	})
}

func setChecksum(ip, tcp []byte) {
	clear(tcp[16:18])
	sum := uint32(unix.IPPROTO_TCP + len(tcp))
	for _, part := range [][]byte{ip[12:20], tcp} {
		for i, b := range part {
			sum += uint32(b) << (8 * (1 - i&1))
		}
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(tcp[16:], ^uint16(sum))
}

func (n *Net) relayedRail(name string, mtu int, delay time.Duration, edit func(from int, frame []byte)) {
	n.tb.Helper()
	type frame struct {
		due  time.Time
		data []byte
	}
	var (
		taps    []*os.File
		learned sync.Map // MAC address to tap
		running sync.WaitGroup
	)
	for i, h := range n.Hosts {
		tap := n.newTap(h)
		taps = append(taps, tap)
		h.IP("link set "+tap.Name()+" name "+name, "link set "+name+" addrgenmode none", fmt.Sprint("link set ", name, " up mtu ", mtu))
		h.AddAddr(name, fmt.Sprintf("10.%d.0.%d/24", n.rails, i+1))
	}
	n.rails++
	for i, from := range taps {
		inFlight := make(chan frame, 4096)
		running.Go(func() {
			defer close(inFlight)
			for buf := make([]byte, 2*mtu); ; {
				length, err := from.Read(buf)
				if err != nil {
					return
				}
				edit(i, buf[:length])
				learned.Store([6]byte(buf[6:]), from)
				inFlight <- frame{time.Now().Add(delay), slices.Clone(buf[:length])}
			}
		})
		running.Go(func() {
			for f := range inFlight {
				time.Sleep(time.Until(f.due))
				owner, known := learned.Load([6]byte(f.data))
				for _, to := range taps {
					if to != from && (!known || owner == to) {
						_, _ = to.Write(f.data) // a switch may drop a frame
					}
				}
			}
		})
	}
	n.tb.Cleanup(func() {
		for _, tap := range taps {
			_ = tap.Close() // ends its reader
		}
		running.Wait()
	})
}

// newTap gives a host an interface, named as the file is, whose frames the file carries.
func (n *Net) newTap(h *Host) *os.File {
	n.tb.Helper()
	must := func(err error) {
		if err != nil {
			n.tb.Fatalf("making a tap device: %v", err)
		}
	}
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	must(err)
	request, err := unix.NewIfreq("wefttap%d")
	must(err)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	must(unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	must(exec.Command("ip", "link", "set", request.Name(), "netns", h.pid).Run())
	return os.NewFile(uintptr(fd), request.Name())
}
