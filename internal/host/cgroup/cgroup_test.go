package cgroup

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestLimits(t *testing.T) {
	const gib, half = "1073741824\n", "536870912\n"
	for name, c := range map[string]struct {
		files   map[string]string
		cpus    float64
		freeMiB int // 0 for no limit
	}{
		"none": {map[string]string{"": "0::/a\n", "a/cpu.max": "max 100000\n", "a/memory.max": "max\n"}, math.Inf(1), 0},
		"version 2, limited above": {map[string]string{
			"": "0::/a/b\n", "a/b/cpu.max": "400000 100000\n", "a/cpu.max": "75000 50000\n",
			"a/memory.max": gib, "a/memory.current": half, "a/memory.stat": "file 9\nactive_file 1048576\ninactive_file 2097152\n",
		}, 1.5, 512 + 3 - 32},
		"version 1, in a container": {map[string]string{
			"": "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x\n", "cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n",
			"memory/memory.limit_in_bytes": gib, "memory/memory.usage_in_bytes": half, "memory/memory.stat": "inactive_file 0\ntotal_inactive_file 1048576\n",
		}, 0.5, 512 + 1 - 32},
		"version 1, unlimited": {map[string]string{
			"": "4:memory:/\n2:cpu:/\n", "cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n", "memory/memory.limit_in_bytes": "9223372036854771712\n",
		}, math.Inf(1), 0},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.files[""])}}
		delete(c.files, "")
		for file, text := range c.files {
			root["sys/fs/cgroup/"+file] = &fstest.MapFile{Data: []byte(text)}
		}
		l := Read(root)
		fits, over := l.CheckMemory(c.freeMiB<<20), l.CheckMemory(c.freeMiB<<20+1)
		if l.CPUs != c.cpus || fits != nil || (over != nil) != (c.freeMiB > 0) {
			t.Errorf("%s: %v CPUs; at the limit: %v; past it: %v", name, l.CPUs, fits, over)
		}
	}
}
