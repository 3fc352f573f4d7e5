// Package cgroup reads the limits that Linux control groups, version 1 or 2, put on
// this process. Where there are none, or they cannot be read, nothing is limited.
package cgroup

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// Limits are those of one process.
type Limits struct {
	// CPUs is the processor time that it may use in each second, or +Inf.
	CPUs float64

	root   fs.FS
	memory []memoryGroup
}

// memoryGroup names the files, and the line of memory.stat, of a group with a limit.
type memoryGroup struct{ dir, limit, usage, statPrefix string }

// Own returns the limits of this process.
var Own = sync.OnceValue(func() *Limits { return Read(os.DirFS("/")) })

// Read finds the limits of the process whose proc/ and sys/ are in root.
func Read(root fs.FS) *Limits {
	l := &Limits{CPUs: math.Inf(1), root: root}
	for _, dir := range l.groups("cpu") {
		quota := slices.Concat(l.fields(dir, "cpu.max"), l.fields(dir, "cpu.cfs_quota_us"), l.fields(dir, "cpu.cfs_period_us"))
		if len(quota) == 2 && number(quota[0]) > 0 && number(quota[1]) > 0 {
			l.CPUs = min(l.CPUs, float64(number(quota[0]))/float64(number(quota[1])))
		}
	}
	for _, dir := range l.groups("memory") {
		for _, g := range []memoryGroup{{dir, "memory.max", "memory.current", ""}, {dir, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}} {
			if limit := l.number(dir, g.limit); limit > 0 && limit < 1<<60 { // version 1 writes a huge number for none
				l.memory = append(l.memory, g)
			}
		}
	}
	return l
}

// groups lists the folders of this process's group and of those above it.
func (l *Limits) groups(controller string) (dirs []string) {
	own, _ := fs.ReadFile(l.root, "proc/self/cgroup")
	for line := range strings.Lines(string(own)) {
		f := strings.SplitN(strings.TrimSpace(line), ":", 3) // id, controllers, path
		if len(f) < 3 || f[1] != "" && !slices.Contains(strings.Split(f[1], ","), controller) {
			continue
		}
		// A container may have its own group mounted as the top, under the host's path.
		top := "sys/fs/cgroup"
		if f[1] != "" {
			top += "/" + controller
		}
		for group := path.Clean("/" + f[2]); ; group = path.Dir(group) {
			dirs = append(dirs, path.Join(top, group))
			if group == "/" {
				break
			}
		}
	}
	return dirs
}

// CheckMemory returns an error, which wraps ENOMEM, unless so many more bytes fit.
// Past the limit the kernel would kill a process rather than fail its request.
func (l *Limits) CheckMemory(bytes int) error {
	const spare = 32 << 20 // for the runtime, and for other ranks that ask at the same moment
	for _, g := range l.memory {
		limit := l.number(g.dir, g.limit)
		free := limit - l.number(g.dir, g.usage)
		stat := l.fields(g.dir, "memory.stat")
		for _, cache := range []string{"active_file", "inactive_file"} { // which the kernel can reclaim
			if i := slices.Index(stat, g.statPrefix+cache); i >= 0 && i+1 < len(stat) {
				free += number(stat[i+1])
			}
		}
		if limit > 0 && int64(bytes) > free-min(spare, limit/8) {
			return fmt.Errorf("%w: only %d MiB are left of the cgroup's limit of %d MiB", syscall.ENOMEM, max(free, 0)>>20, limit>>20)
		}
	}
	return nil
}

func (l *Limits) fields(dir, file string) []string {
	text, _ := fs.ReadFile(l.root, path.Join(dir, file))
	return strings.Fields(string(text))
}

func (l *Limits) number(dir, file string) int64 {
	return number(strings.Join(l.fields(dir, file), " "))
}

// number reads "max", and anything else that is no number, as 0.
func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}
