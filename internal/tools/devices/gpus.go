package devices

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/transport"
)

// CUDA stands in the place of a transport in the rows of GPUs.
const CUDA = "cuda"

// gpuSurvey is what decides the paths out of a host's GPUs.
type gpuSurvey struct {
	plan.GPUOptions
	hardware  *plan.Hardware
	gpus      []cuda.Device
	canAccess func(ordinal, peer int) bool
	adapters  transport.GPUAccess // what any of those in use offers
}

func newSurvey(cfg weft.Config, h *plan.Hardware) *gpuSurvey {
	return &gpuSurvey{GPUOptions: plan.GPUOptions{P2PDisable: cfg.P2PDisable, GDRLevel: cfg.NetGDRLevel}, hardware: h}
}

// gpusOnThisMachine asks the driver. A machine with no sign of a GPU gets no rows.
func gpusOnThisMachine(cfg weft.Config, h *plan.Hardware, network List) List {
	s := newSurvey(cfg, h)
	driver, err := cuda.Load()
	if err == nil {
		s.gpus, err = driver.Devices()
	}
	if errors.Is(err, cuda.ErrNoGPU) && !slices.ContainsFunc(h.Graph.Nodes, view.RunsCUDA) {
		return nil
	}
	if err != nil {
		return List{{Transport: CUDA, Device: transport.Device{Reason: err.Error()}}}
	}
	s.canAccess = driver.CanAccess
	for _, r := range network {
		if r.Used && r.Transport == h.Transport {
			s.adapters |= r.GPU
		}
	}
	return s.rows("the driver runs CUDA " + cuda.VersionString(driver.Version()))
}

// describedGPUs supposes that the driver and the adapters allow whatever the topology does.
func describedGPUs(cfg weft.Config, g *graph.Graph, network List) List {
	s := newSurvey(cfg, &plan.Hardware{Graph: g, RDMA: true})
	s.canAccess = func(int, int) bool { return true }
	s.adapters = transport.PeerMemory
	for _, r := range network {
		if r.Used && r.Port > 0 && len(s.hardware.Ports) < plan.MaxPorts {
			s.hardware.Ports = append(s.hardware.Ports, plan.Port{Name: r.Name, Number: r.Port, MBs: plan.MBs(r.PathGBs), Placed: true})
		}
	}
	for _, node := range g.Of(graph.GPU) {
		if n := g.Nodes[node]; view.RunsCUDA(n) && n.Host == 0 {
			s.gpus = append(s.gpus, cuda.Device{Ordinal: n.Index, Name: n.Name, BusID: cmp.Or(n.BusID, n.ID), GPUDirect: true})
		}
	}
	return s.rows("supposing that its driver works")
}

func (s *gpuSurvey) rows(reason string) (rows List) {
	for _, gpu := range s.gpus {
		row := Row{Transport: CUDA, Device: transport.Device{
			Name: fmt.Sprint("GPU ", gpu.Ordinal), Used: true, Reason: reason, Details: map[string]any{"busid": gpu.BusID},
		}}
		if gpu.Name != "" {
			row.Details["model"] = gpu.Name
		}
		if gpu.Bytes > 0 {
			row.Details["memory_mib"] = gpu.Bytes >> 20
		}
		for _, peer := range s.gpus {
			if peer != gpu || len(s.gpus) == 1 {
				row.Paths.Add(gpu.Ordinal, peer.Ordinal, s.between(gpu, peer))
			}
		}
		row.Paths = append(row.Paths, view.GPUPath{GPU: gpu.Ordinal, GPUPath: s.toNetwork(gpu)})
		rows = append(rows, row)
	}
	return rows
}

func (s *gpuSurvey) between(a, b cuda.Device) plan.GPUPath {
	path := s.Between(s.hardware.Graph, a.BusID, b.BusID)
	if path.Kind == plan.Peer && !s.canAccess(a.Ordinal, b.Ordinal) {
		return plan.GPUPath{Kind: plan.Pinned, Why: "the driver gives no peer access"}
	}
	return path
}

func (s *gpuSurvey) toNetwork(gpu cuda.Device) plan.GPUPath {
	switch path := s.ToNetwork(s.hardware, gpu.BusID, nil); {
	case path.Kind != plan.GPUDirect:
		return path
	case !gpu.GPUDirect && !gpu.DMABuf:
		return plan.GPUPath{Kind: plan.Staged, Why: "the GPU does not offer GPUDirect RDMA"}
	case (transport.GPUMemory{Exported: gpu.DMABuf}).Via(s.adapters) == 0:
		return plan.GPUPath{Kind: plan.Staged, Why: "the GPU and the adapters share no dma-buf support, and no peer-memory module is loaded"}
	default:
		return path
	}
}

// Split parts the rows of transports from those of GPUs, which come last.
func (l List) Split() (transports, gpus List) {
	if at := slices.IndexFunc(l, func(r Row) bool { return r.Transport == CUDA }); at >= 0 {
		return l[:at], l[at:]
	}
	return l, nil
}
