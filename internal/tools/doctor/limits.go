package doctor

import (
	"math"
	"os"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/human"
)

const (
	// Staging takes 8 MiB for each adapter and communicator, and users register more.
	ampleLockedMemory = 1 << 30

	ampleOpenFiles = 4096
)

func (r *Report) checkLimits(hasRDMA bool) {
	var locked, files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &locked) == nil {
		r.checkLockLimit(locked.Cur, exemptFromLockLimit(), hasRDMA)
	}
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil && files.Cur < ampleOpenFiles {
		r.add("open files", Note, "raise it with `ulimit -n 65536`, or systemd's LimitNOFILE",
			"the limit of %d open files is low for an all-to-all among hundreds of ranks", files.Cur)
	}
}

func (r *Report) checkLockLimit(limit uint64, exempt, hasRDMA bool) {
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
	case hasRDMA:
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
