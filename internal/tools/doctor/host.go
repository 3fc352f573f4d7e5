package doctor

import (
	"context"
	"io/fs"
	"os"
	"slices"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/tools/devices"
)

// CheckHost examines this machine under the settings in environ.
func CheckHost(ctx context.Context, environ []string) *Report {
	r := &Report{}
	r.checkHost(ctx, r.checkSettings(environ))
	return r
}

// checkHost returns the devices, which are nil if a rank could not start.
func (r *Report) checkHost(ctx context.Context, cfg weft.Config) devices.List {
	list := r.checkDevices(cfg, control.Config{Addr: cfg.Addr}.OnLoopback(), func(cfg weft.Config) (devices.List, error) { return devices.OnThisMachine(ctx, cfg) })
	list, gpus := list.Split()
	r.tryGPUs(ctx, gpus, cfg.Rank, cfg.Size)
	r.checkPlugin(cfg, list)
	r.checkStart(ctx, cfg)
	r.checkSharedMemory(ctx, slices.Equal(cfg.Transports, []string{shmem.Transport}))
	r.checkLimits(lockNeed(list))
	root := os.DirFS("/")
	r.checkPCI(root, graph.Detect(root))
	return list
}

// CheckSnapshot examines what a copy of another machine's sysfs can show.
func CheckSnapshot(root fs.FS, environ []string) *Report {
	r := &Report{}
	g := graph.Detect(root)
	r.checkDevices(r.checkSettings(environ), false, func(cfg weft.Config) (devices.List, error) {
		g.Log(cfg.Log)
		return devices.FromSnapshot(root, cfg)
	})
	r.checkPCI(root, g)
	return r
}
