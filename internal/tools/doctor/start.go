package doctor

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/launch"
	"github.com/weftccl/weft/internal/plan"
)

// checkStart tries what Join needs besides devices.
func (r *Report) checkStart(ctx context.Context, cfg weft.Config) {
	if cfg.Token == "" && cfg.Store == nil {
		if _, source, err := launch.UserSecret(); err != nil {
			r.add("secret", Problem, "correct the file, or set WEFT_TOKEN", "%v", err)
		} else {
			r.ok("secret", "from %s; hosts that meet at an address need the same file, or WEFT_TOKEN", source)
		}
	}
	if cfg.TraceDir != "" {
		if err := canWriteIn(cfg.TraceDir); err != nil {
			r.add("trace", Problem, "name a folder that can be written in WEFT_TRACE, or unset it", "no trace can be written in %s: %v", cfg.TraceDir, err)
		}
	}
	if cfg.PlanFile != "" && cfg.Rank == 0 {
		if err := canSave(cfg.PlanFile); err != nil {
			r.add("plan", Problem, "name a file in a folder that can be written in WEFT_PLAN_FILE, or unset it", "no plan can be saved as %s: %v", cfg.PlanFile, err)
		}
	}
	if cfg.Size > 1 {
		return // its own Join shows the rest
	}
	if cfg.Reproducible && !plan.KeepsOrder(cfg.Algo) {
		r.add("settings", Problem, "unset one of them", "WEFT_ALGO=%s does not reduce in rank order, as WEFT_REPRODUCIBLE demands", cfg.Algo)
	}
	if _, err := netif.Choose(netif.Options{Loopback: true}); err != nil {
		r.add(deviceCheck, Problem, "bring it up with `ip link set lo up`", "a job within this host cannot start: %v", err)
	}
	if err := tryPorts(ctx, cfg); err != nil {
		r.add("ports", Problem, "widen WEFT_PORT_RANGE", "%v", err)
	}
}

// canWriteIn makes no folder, and leaves no file.
func canWriteIn(dir string) error {
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) && filepath.Dir(dir) != dir {
		return canWriteIn(filepath.Dir(dir))
	}
	return tryFile(dir)
}

// canSave follows Join, which makes no folder for a plan, and appends to what is no plain file.
func canSave(path string) error {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return unix.EISDIR
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return unix.Access(path, unix.W_OK)
	}
	return tryFile(filepath.Dir(path))
}

func tryFile(dir string) error {
	file, err := os.CreateTemp(dir, "weft-doctor")
	if err != nil {
		return err
	}
	return errors.Join(file.Close(), os.Remove(file.Name()))
}

// tryPorts takes as many ports of the range as one rank does on an address.
func tryPorts(ctx context.Context, cfg weft.Config) error {
	ports, rangeErr := netif.ParsePortRange(cfg.PortRange)
	found, err := netif.Choose(netif.Options{Ifname: cfg.SocketIfname})
	if rangeErr != nil || err != nil || ports.First == 0 {
		return nil //nolint:nilerr // the checks of settings and devices report those
	}
	need := 1 // for control
	if len(cfg.Transports) == 0 || slices.Contains(cfg.Transports, "socket") {
		need++
	}
	var held []net.Listener
	defer func() { mesh.CloseAll(held) }()
	for range need {
		l, err := netif.Listen(ctx, found[0].Addr(0), ports)
		if err != nil {
			return err
		}
		held = append(held, l)
	}
	return nil
}

// tryCalls makes the connections that a program's calls may, with messages that
// fill packets. The ranks listed, one for each host, all exchange with each other.
func tryCalls(ctx context.Context, c *weft.Comm, leaders []int) error {
	const (
		length   = 64 << 10
		furthest = 64 // in the list, which bounds a rank's connections
	)
	sum := make([]float32, 4*length)
	if err := weft.AllReduce(ctx, c, sum, sum, weft.Sum); err != nil {
		return err
	}
	dst, src := make([][]byte, c.Size()), make([][]byte, c.Size())
	if me := slices.Index(leaders, c.Rank()); me >= 0 {
		for _, peer := range leaders[max(0, me-furthest):min(len(leaders), me+furthest+1)] {
			dst[peer], src[peer] = make([]byte, length), make([]byte, length)
		}
	}
	return weft.AllToAllV(ctx, c, dst, src)
}
