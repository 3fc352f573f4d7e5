package netns

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/weftccl/weft/internal/testing/testenv"
)

// Host has its own network, PID, IPC, UTS and mount namespaces, and Name as its
// host name. Its methods fail the test on an error, so call them on the test's
// goroutine.
type Host struct {
	Name string

	tb    testing.TB
	pid   string // of its process 1, as the test sees it
	addrs map[string]string

	mu      sync.Mutex
	started []*os.Process
}

// Run runs a command on the host and returns its output.
func (h *Host) Run(argv ...string) string {
	h.tb.Helper()
	return h.output(h.Exec(argv...), argv)
}

// NetworkOnly returns a command prefix that enters the host's network namespace
// and no other, like a container that sees its machine's processes.
func (h *Host) NetworkOnly() []string { return []string{"nsenter", "--target", h.pid, "--net"} }

// IP runs commands of ip(8), such as "link set eth0 down", and returns their output.
func (h *Host) IP(commands ...string) string {
	h.tb.Helper()
	// It stays in the test's PID namespace, where a pid can name another host.
	argv := append(h.NetworkOnly(), "ip", "-batch", "-")
	cmd := &Cmd{Cmd: exec.Command(argv[0], argv[1:]...)}
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	return h.output(cmd, commands)
}

func (h *Host) output(cmd *Cmd, what []string) string {
	h.tb.Helper()
	var complaint strings.Builder
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		h.tb.Fatalf("on %s: %q: %v: %s", h.Name, what, err, &complaint)
	}
	return string(out)
}

// AddAddr gives an interface an address, such as 10.0.0.1/24 or fd00::1/64,
// which can be used at once.
func (h *Host) AddAddr(ifname, prefix string) {
	h.tb.Helper()
	command := "addr add " + prefix + " dev " + ifname
	if strings.Contains(prefix, ":") {
		command += " nodad"
	}
	h.IP(command)
	if h.addrs[ifname] == "" {
		h.addrs[ifname], _, _ = strings.Cut(prefix, "/")
	}
}

// Addr returns an interface's first address, without its prefix length.
func (h *Host) Addr(ifname string) string {
	h.tb.Helper()
	if h.addrs[ifname] == "" {
		h.tb.Fatalf("%s has no address on %s", h.Name, ifname)
	}
	return h.addrs[ifname]
}

// Bytes returns what the kernel has counted on an interface.
func (h *Host) Bytes(ifname string) (sent, received int64) {
	h.tb.Helper()
	var links []struct {
		Stats64 struct{ Rx, Tx struct{ Bytes int64 } }
	}
	out := h.Run("ip", "-json", "-statistics", "link", "show", "dev", ifname)
	if err := json.Unmarshal([]byte(out), &links); err != nil || len(links) != 1 {
		h.tb.Fatalf("reading the counters of %s from %q: %v", ifname, out, err)
	}
	return links[0].Stats64.Tx.Bytes, links[0].Stats64.Rx.Bytes
}

// ResetTCP resets the host's established TCP connections, or those that match a
// filter of ss(8) such as "dport = :29500", and returns how many.
func (h *Host) ResetTCP(filter ...string) int {
	h.tb.Helper()
	testenv.Program(h.tb, "ss")
	argv := append([]string{"ss", "--kill", "--tcp", "--numeric", "--no-header", "state", "established"}, filter...)
	return strings.Count(h.Run(argv...), "\n")
}
