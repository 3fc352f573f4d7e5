package launch

import (
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/dl"
)

const (
	pmixScopeGlobal = 3
	pmixTypeString  = 3
	pmixKey         = "weft.greeting"
)

// pmixProc is pmix_proc_t.
type pmixProc struct {
	_    [256]byte // the namespace
	rank uint32
}

// pmixValue is pmix_value_t, with its union read as a string.
type pmixValue struct {
	kind uint16
	text *byte
	_    [16]byte
}

// pmix holds the library's functions. No call passes any pmix_info_t.
type pmix struct {
	init     func(me *pmixProc, info, ninfo uintptr) int32
	put      func(scope uint8, key string, value *pmixValue) int32
	commit   func() int32
	fence    func(procs, nprocs, info, ninfo uintptr) int32
	get      func(from *pmixProc, key string, info, ninfo uintptr, value **pmixValue) int32
	finalize func(info, ninfo uintptr) int32
	explain  func(status int32) string
}

func loadPMIx(rank int) (broadcast, error) {
	lib, err := dl.OpenGlobal(pmixPath())
	if err != nil {
		return nil, err
	}
	var p pmix
	err = lib.Bind(map[string]any{
		"PMIx_Init": &p.init, "PMIx_Put": &p.put, "PMIx_Commit": &p.commit, "PMIx_Fence": &p.fence,
		"PMIx_Get": &p.get, "PMIx_Finalize": &p.finalize, "PMIx_Error_string": &p.explain,
	})
	return func(value []byte) ([]byte, error) { return p.broadcast(rank, value) }, err
}

// pmixPath prefers the library that the launcher itself has loaded, which
// matches its server and is often not on the loader's path.
func pmixPath() string {
	for pid := fmt.Sprint(os.Getppid()); pid != "" && pid != "0"; pid = parentOf(pid) {
		maps, _ := os.ReadFile("/proc/" + pid + "/maps") // unreadable is as good as no match
		for line := range strings.Lines(string(maps)) {
			_, path, _ := strings.Cut(strings.TrimSpace(line), " /")
			if strings.HasPrefix(filepath.Base(path), "libpmix.so") && unix.Access("/"+path, unix.R_OK) == nil {
				return "/" + path
			}
		}
	}
	return "libpmix.so.2"
}

func parentOf(pid string) string {
	status, _ := os.ReadFile("/proc/" + pid + "/status")
	_, rest, _ := strings.Cut(string(status), "\nPPid:")
	parent, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(parent)
}

func (p *pmix) broadcast(rank int, value []byte) ([]byte, error) {
	var pinned runtime.Pinner
	defer pinned.Unpin()
	proc := new(pmixProc)
	if err := p.check("Init", p.init(proc, 0, 0)); err != nil {
		return nil, err
	}
	defer p.finalize(0, 0) // or mpirun takes this rank's exit for a crash

	if rank == 0 {
		text := append(hex.AppendEncode(nil, value), 0)
		pinned.Pin(&text[0])
		if err := p.check("Put", p.put(pmixScopeGlobal, pmixKey, &pmixValue{kind: pmixTypeString, text: &text[0]})); err != nil {
			return nil, err
		}
	}
	if err := p.check("Commit", p.commit()); err != nil {
		return nil, err
	}
	if err := p.check("Fence", p.fence(0, 0, 0, 0)); err != nil {
		return nil, err
	}
	var err error
	if rank != 0 {
		proc.rank = 0
		value, err = p.read(proc)
	}
	// Rank 0 stays until everybody has read.
	if err == nil {
		err = p.check("Fence", p.fence(0, 0, 0, 0))
	}
	return value, err
}

// read leaves the one small value that the library allocates unfreed.
func (p *pmix) read(from *pmixProc) ([]byte, error) {
	var value *pmixValue
	if err := p.check("Get", p.get(from, pmixKey, 0, 0, &value)); err != nil {
		return nil, err
	}
	if value == nil || value.kind != pmixTypeString {
		return nil, fmt.Errorf("PMIx key %s does not hold a string", pmixKey)
	}
	return hex.DecodeString(unix.BytePtrToString(value.text))
}

func (p *pmix) check(call string, status int32) error {
	if status == 0 {
		return nil
	}
	return fmt.Errorf("PMIx_%s: %s", call, p.explain(status))
}
