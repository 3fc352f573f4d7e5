package netns

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/testing/testenv"
)

// ShapeHosts is Shape for some of the rail's hosts.
func (r *Rail) ShapeHosts(mbit int, hosts ...*Host) {
	r.net.tb.Helper()
	for _, h := range hosts {
		h.shape(r.Name, mbit)
		r.net.fabric.shape(r.ports[h], mbit)
	}
}

// shape limits what an interface sends. On a slow link its burst is less than Shape's,
// which would pass a whole short probe.
func (h *Host) shape(ifname string, mbit int) {
	h.tb.Helper()
	testenv.Program(h.tb, "tc")
	burst := max(4<<10, mbit*125, min(72<<10, mbit*750))
	h.Run(strings.Fields(fmt.Sprintf("tc qdisc replace dev %s root tbf rate %dmbit burst %d limit %d", ifname, mbit, burst, max(1<<20, mbit*6250)))...)
}

// Rack moves hosts to a switch of their own, whose link to the rail's carries mbit
// Mbit/s each way. It returns that link's counters, as for [Host.Bytes].
func (r *Rail) Rack(mbit int, hosts ...*Host) (uplink func() (sent, received int64)) {
	r.net.tb.Helper()
	up, down := r.ports[hosts[0]]+"up", r.ports[hosts[0]]+"dn"
	r.net.fabric.IP("link add " + up + " type veth peer name " + down)
	r.net.fabric.shape(up, mbit)
	r.net.fabric.shape(down, mbit)
	r.moveBehind(up, down, hosts)
	return func() (sent, received int64) { return r.net.fabric.Bytes(up) }
}

// Site moves hosts to a switch of their own, whose link to the rail's holds every frame
// for the given time. As with DelayedRail, that link is good for small messages only.
func (r *Rail) Site(delay time.Duration, hosts ...*Host) {
	r.net.tb.Helper()
	tap := func(name string) *os.File {
		file := r.net.newTap(r.net.fabric)
		r.net.fabric.IP("link set " + file.Name() + " name " + name)
		return file
	}
	names := [2]string{r.ports[hosts[0]] + "up", r.ports[hosts[0]] + "dn"}
	up, down := tap(names[0]), tap(names[1])
	var running sync.WaitGroup
	running.Go(func() { relay(up, down, delay) })
	running.Go(func() { relay(down, up, delay) })
	r.net.tb.Cleanup(func() {
		_, _ = up.Close(), down.Close() // ends the relays
		running.Wait()
	})
	r.moveBehind(names[0], names[1], hosts)
}

// relay passes frames on late, until from is closed.
func relay(from, to *os.File, delay time.Duration) {
	type frame struct {
		due  time.Time
		data []byte
	}
	inFlight := make(chan frame, 4096)
	go func() {
		defer close(inFlight)
		for buf := make([]byte, 2048); ; {
			length, err := from.Read(buf)
			if err != nil {
				return
			}
			inFlight <- frame{time.Now().Add(delay), slices.Clone(buf[:length])}
		}
	}()
	for f := range inFlight {
		time.Sleep(time.Until(f.due))
		_, _ = to.Write(f.data) // a link may drop a frame
	}
}

// moveBehind puts hosts on a new bridge, which a link's two ends join to the rail's.
func (r *Rail) moveBehind(up, down string, hosts []*Host) {
	r.net.tb.Helper()
	first := r.ports[hosts[0]]
	rail, _, _ := strings.Cut(first, "p")
	script := []string{
		"link add " + first + "sw type bridge mcast_snooping 0", "link set " + first + "sw up",
		"link set " + up + " master " + first + "sw up", "link set " + down + " master " + rail + " up",
	}
	for _, h := range hosts {
		script = append(script, "link set "+r.ports[h]+" master "+first+"sw")
	}
	r.net.fabric.IP(script...)
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		if strings.Count(r.net.fabric.IP("link show "+up, "link show "+down), "state DOWN") == 0 {
			return
		} else if time.Now().After(deadline) {
			r.net.tb.Fatalf("%s did not come up", up)
		}
	}
}
