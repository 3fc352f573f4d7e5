package weftcmd

import (
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
	"github.com/weftccl/weft/internal/tools/bench"
)

const eightGPUs = "../../graph/testdata/eight-gpus.xml"

// wantLines runs a command that must succeed, and looks for each pattern with runs of spaces as one.
func wantLines(t *testing.T, env []string, command string, patterns ...string) string {
	t.Helper()
	stdout, stderr, status := runWeft(t, append(env, "WEFT_SOCKET_IFNAME=lo"), strings.Fields(command)...)
	stdout = regexp.MustCompile(` +`).ReplaceAllString(stdout, " ")
	missing := slices.DeleteFunc(patterns, func(p string) bool { return regexp.MustCompile(p).MatchString(stdout) })
	if status != 0 || len(missing) > 0 {
		t.Errorf("%v weft %s: status %d, and no %q in\n%s%s", env, command, status, missing, stdout, stderr)
	}
	return stdout
}

func TestToolsSayNothingOfGPUsWhereThereAreNone(t *testing.T) {
	if _, err := cuda.Load(); !errors.Is(err, cuda.ErrNoGPU) {
		t.Skip("this machine has a GPU")
	}
	for _, command := range []string{"devices", "doctor", "plan --hosts 2"} {
		if out := wantLines(t, nil, command); regexp.MustCompile(`GPU \d|GPU buffers|cuda -| gpu `).MatchString(out) {
			t.Errorf("weft %s:\n%s", command, out)
		}
	}
}

func TestDevicesShowsTheDriversGPUs(t *testing.T) {
	two := fakecuda.Env(fakecuda.Options{Devices: 2})
	wantLines(t, []string{two}, "devices", `cuda GPU 1 - yes the driver runs CUDA 13.0 \(busid=00f0:02:00.0`,
		"GPU 0 GPU 1 peer the topology lacks", "GPU 1 other hosts staged the network has no RDMA")
	wantLines(t, []string{two, "NCCL_P2P_DISABLE=1"}, "devices --format json", `"path": ?"pinned",\s*"why": ?"WEFT_P2P_DISABLE is set"`)
	wantLines(t, []string{fakecuda.Env(fakecuda.Options{RefusePeer: true})}, "devices", "GPU 0 GPUs 1,2,3 pinned the driver gives no peer access")
	wantLines(t, []string{fakecuda.Env(fakecuda.Options{Devices: 1})}, "devices", "GPU 0 GPU 0 peer the ranks share one GPU")
}

func TestDoctorTriesTheGPUs(t *testing.T) {
	wantLines(t, []string{fakecuda.Env(fakecuda.Options{Devices: 2})}, "doctor",
		"ok gpu GPU 1 pins 128.* runs weft's kernels", "note gpu GPU 0 to GPU 1: peer, since the topology lacks")
	wantLines(t, []string{fakecuda.Env(fakecuda.Options{Devices: 1, RefusePin: true})}, "doctor", "warning gpu .*GPU 0 would fail: cannot pin")
	wantLines(t, []string{"WEFT_TOPO_FILE=" + eightGPUs, "CUDA_VISIBLE_DEVICES="}, "doctor", "warning gpu no GPU: NVIDIA's driver")
}

func TestPlanAndDevicesShowThePathsOfADescribedHost(t *testing.T) {
	for _, command := range []string{"plan --hosts 2 --xml " + eightGPUs, "devices --xml " + eightGPUs} {
		wantLines(t, nil, command, "GPU 0 GPUs 1-7 peer the GPUs are NVL apart", "GPU 2 other hosts gpudirect mlx5_1 is PIX away, within")
		wantLines(t, []string{"WEFT_P2P_DISABLE=1", "NCCL_NET_GDR_LEVEL=0"}, command,
			"GPU 0 GPUs 1-7 pinned WEFT_P2P_DISABLE", "GPU 2 other hosts staged .* beyond WEFT_NET_GDR_LEVEL=LOC")
	}
	var plan struct {
		Hosts []struct{ Paths view.GPUPaths } `json:"gpu_paths"`
	}
	err := json.Unmarshal([]byte(wantLines(t, nil, "plan --format json --ranks-per-host 16 --xml "+eightGPUs)), &plan)
	if err != nil || len(plan.Hosts) != 1 || !slices.Equal(plan.Hosts[0].Paths[0].To, []int{0}) || plan.Hosts[0].Paths[0].Kind != "peer" {
		t.Errorf("two ranks on each GPU: %+v, %v", plan, err)
	}
	if out := wantLines(t, nil, "plan --xml ../../graph/testdata/amd.xml"); strings.Contains(out, "GPU buffers") {
		t.Errorf("AMD's GPUs get paths:\n%s", out)
	}
}

func TestBenchOnGPUs(t *testing.T) {
	testgpu.Use(t)
	for setting, path := range map[string]string{"WEFT_P2P_DISABLE=0": "peer", "WEFT_P2P_DISABLE=1": "pinned", "WEFT_TRANSPORT=socket": "staged"} {
		for flags, want := range map[string]int{"--sizes 0,30K": 10*2 + 1, "--sizes 1K --in-place --rewrite -d bf16 -o avg --root 2": 10} {
			rows := benchRows(t, []string{setting}, "bench -n 3 -c all --device cuda "+flags)
			if len(rows) != want || slices.ContainsFunc(rows, func(r bench.Row) bool { return r.Device != "cuda" || r.Enqueue <= 0 || r.Latency < r.Enqueue }) {
				t.Errorf("%s %s: want %d rows on GPUs, got %+v", setting, flags, want, rows)
			}
		}
		wantLines(t, []string{setting}, "bench -n 2 --device cuda:0 --sizes 8,3M --loops 1 --loop-time 0s", "2 ranks on cuda over ",
			"wrong latency enqueue path\n", ` 8 2 .* 0( \d+\.\d\d){2} staged\n 3145728 .* `+path+"\n")
	}
}

func TestBenchSaysWhyItHasNoGPU(t *testing.T) {
	for _, c := range [][3]string{
		{"CUDA_VISIBLE_DEVICES=", "--device cuda", "--device cuda: no GPU"},
		{fakecuda.Env(fakecuda.Options{}), "--device cuda:4", "sees 4 GPUs"},
		{fakecuda.Env(fakecuda.Options{}), "--device tpu", "want cpu, cuda or cuda:N"},
		{fakecuda.Env(fakecuda.Options{}), "--device cuda --alloc", "does not go with"},
		{fakecuda.Env(fakecuda.Options{RefuseAlloc: true}), "--device cuda", "has no room"},
	} {
		_, stderr, status := runWeft(t, c[:1], strings.Fields("bench -n 2 --sizes 8 "+c[1])...)
		if status != 1 || !strings.Contains(stderr, c[2]) {
			t.Errorf("%s: status %d: %s", c[1], status, stderr)
		}
	}
}
