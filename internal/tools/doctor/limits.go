package doctor

import (
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/tools/devices"
)

const (
	// Staging takes 8 MiB for each adapter and communicator, and users register more.
	ampleLockedMemory = 1 << 30

	leastLockedMemory = 8 << 20

	// A rank of two needs about this many with one rail.
	leastOpenFiles = 32
	ampleOpenFiles = 4096
)

// lockNeed says how much it matters if no memory can be locked.
func lockNeed(list devices.List) Level {
	switch {
	case !slices.ContainsFunc(list, func(d devices.Row) bool { return d.Name != "" && (d.Transport == "ib" || d.Transport == "ncclnet") }):
		return Note
	case slices.ContainsFunc(list, func(d devices.Row) bool { return d.Used && d.Transport != "ib" && d.Transport != shmem.Transport }):
		return Warning
	}
	return Problem
}

func (r *Report) checkLimits(need Level) {
	var locked, files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &locked) == nil {
		r.checkLockLimit(locked.Cur, exemptFromLockLimit(), need)
	}
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil {
		r.checkFileLimit(files.Cur)
	}
}

func (r *Report) checkFileLimit(limit uint64) {
	const check, remedy = "open files", "raise it with `ulimit -n 65536`, or systemd's LimitNOFILE"
	switch {
	case limit < leastOpenFiles:
		r.add(check, Problem, remedy, "the limit of %d open files is too low for a job", limit)
	case limit < ampleOpenFiles:
		r.add(check, Note, remedy, "the limit of %d open files is low for an all-to-all among hundreds of ranks", limit)
	}
}

func (r *Report) checkLockLimit(limit uint64, exempt bool, need Level) {
	const (
		check  = "memory lock"
		remedy = "raise it with `ulimit -l unlimited`, Docker's --ulimit memlock=-1 or systemd's LimitMEMLOCK=infinity"
	)
	switch {
	case limit >= math.MaxInt64:
		r.ok(check, "unlimited")
	case limit >= ampleLockedMemory:
		r.ok(check, "the limit is %v", human.Size(limit))
	case exempt:
		r.ok(check, "the limit (ulimit -l) is %v, but does not bind a process with CAP_IPC_LOCK, as this is", human.Size(limit))
	case need == Problem && limit <= leastLockedMemory:
		r.add(check, Problem, remedy, "the limit of %v is too low for RDMA, and no other transport reaches another host", human.Size(limit))
	case need != Note:
		r.add(check, Warning, remedy, "the limit of %v is too low for RDMA, which pins its buffers", human.Size(limit))
	default:
		r.add(check, Note, remedy, "the limit of %v would be too low for RDMA, which this host does not use", human.Size(limit))
	}
}

// exemptFromLockLimit looks for CAP_IPC_LOCK, which counts only in the first
// user namespace: the one that maps every id.
func exemptFromLockLimit() bool {
	const capIPCLock = 14
	status, _ := os.ReadFile("/proc/self/status")
	ids, err := os.ReadFile("/proc/self/uid_map")
	match := regexp.MustCompile(`CapEff:\s*(\w+)`).FindSubmatch(status)
	if match == nil || err == nil && !regexp.MustCompile(`\s4294967295\s*$`).Match(ids) {
		return false
	}
	caps, _ := strconv.ParseUint(string(match[1]), 16, 64)
	return caps&(1<<capIPCLock) != 0
}
