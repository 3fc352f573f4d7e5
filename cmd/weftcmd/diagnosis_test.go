package weftcmd

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/tools/doctor"
)

func TestDevices(t *testing.T) {
	stdout, stderr, status := runWeft(t, []string{"NCCL_SOCKET_IFNAME=lo", "WEFT_TRANSPORT=socket"}, "devices", "--format", "json")
	var rows []struct {
		Transport, Name, Reason string
		Used                    bool
	}
	if err := json.Unmarshal([]byte(stdout), &rows); err != nil || status != 0 || len(rows) < 4 {
		t.Fatal(err, stdout, stderr)
	}
	for _, r := range rows {
		if r.Reason == "" || r.Transport != "cuda" && r.Used != (r.Transport == "socket" && strings.HasPrefix(r.Name, "lo")) {
			t.Errorf("%+v", r)
		}
	}
	if _, stderr, status := runWeft(t, []string{"NCCL_SOCKET_IFNAME=nosuch"}, "devices"); status != 1 || !strings.Contains(stderr, `NCCL_SOCKET_IFNAME="nosuch"`) {
		t.Errorf("status %d: %s", status, stderr)
	}
}

func TestDoctorOnOneHost(t *testing.T) {
	for _, c := range []struct {
		setting, flag, want string
		status              int
	}{
		{"WEFT_TIMOUT=1s", "--strict=false", "rename it to WEFT_TIMEOUT", 0},
		{"WEFT_TIMOUT=1s", "--strict", "rename it to WEFT_TIMEOUT", 1},
		{"WEFT_TIMEOUT=soon", "--format=text", `WEFT_TIMEOUT="soon"`, 1},
		{"WEFT_NET_PLUGIN=nosuch", "--format=json", "libnccl-net-nosuch.so", 1},
	} {
		stdout, stderr, status := runWeft(t, []string{c.setting, "WEFT_SOCKET_IFNAME=lo"}, "doctor", c.flag)
		if status != c.status || !strings.Contains(stdout, c.want) || !strings.Contains(stdout, "shared memory") {
			t.Errorf("%s: status %d\n%s%s", c.setting, status, stdout, stderr)
		}
	}
}

func TestDoctorAsAJobOnOneHost(t *testing.T) {
	stdout, stderr, status := runWeft(t, nil, "run", "-n", "3", "weft", "doctor", "--format", "json")
	var report doctor.Report
	if err := json.Unmarshal([]byte(strings.ReplaceAll(stdout, "[0] ", "")), &report); err != nil || status != 0 {
		t.Fatal(err, stdout, stderr)
	}
	if len(report.Links) != 1 || slices.Min(report.Links[0].GBs[:]) <= 0 || report.Links[0].LatencyMicros <= 0 {
		t.Error(stdout)
	}
}

func TestTraceOfARealJob(t *testing.T) {
	dir := t.TempDir()
	if _, stderr, status := runWeft(t, []string{"WEFT_TRACE=" + dir}, "bench", "-n", "2", "--sizes", "1M", "--loops", "1"); status != 0 {
		t.Fatal(stderr)
	}
	stdout, stderr, status := runWeft(t, nil, "trace", dir)
	merged, err := os.ReadFile(filepath.Join(dir, "merged.json"))
	if status != 0 || err != nil || !json.Valid(merged) || !strings.Contains(string(merged), `"AllReduce","ph":"X","pid":1`) ||
		strings.Contains(stdout, "nothing to compare") || strings.Contains(stdout, "breaks off") {
		t.Error(err, stdout, stderr)
	}
	if _, stderr, status := runWeft(t, nil, "trace", dir, "-o", filepath.Join(dir, "rank-0.json")); status != 1 || !strings.Contains(stderr, "own trace") {
		t.Errorf("overwrote a rank's trace: %s", stderr)
	}
	if _, stderr, status := runWeft(t, nil, "trace"); status != 1 || !strings.Contains(stderr, "needs one folder") {
		t.Errorf("with no folder: %s", stderr)
	}
}

func TestNCCLsFileReachesTheCommand(t *testing.T) {
	file := filepath.Join(t.TempDir(), "site.conf")
	if err := os.WriteFile(file, []byte("NCCL_SOCKET_IFNAME=lo\nNCCL_NET_PLUGIN=nosuch\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	stdout, stderr, status := runWeft(t, []string{"TEST_NCCL_FILES=1", "NCCL_CONF_FILE=" + file}, "doctor")
	if status != 0 || !strings.Contains(stdout, `NCCL_SOCKET_IFNAME="lo" (from `+file+":1)") ||
		!strings.Contains(stdout, "socket lo") || !strings.Contains(stdout, "goes on without it") {
		t.Errorf("status %d\n%s%s", status, stdout, stderr)
	}
}

func TestAJobAsPeopleTypeIt(t *testing.T) {
	t.Chdir(t.TempDir())
	stdout, stderr, status := runWeft(t, []string{"WEFT_TRANSPORT= 'TCP'", "WEFT_TIMEOUT=90 sec", "WEFT_TRACE=off"},
		"bench", "-n", "2", "--sizes", "8", "-d", "FP32,bf16", "--loop-time", "1 ms", "--format", "JSON")
	left, _ := os.ReadDir(".")
	if status != 0 || len(left) > 0 || strings.Count(stdout, `"socket"`) != 2 || !strings.Contains(stdout, "bfloat16") {
		t.Errorf("status %d, files %v\n%s%s", status, left, stdout, stderr)
	}
}
