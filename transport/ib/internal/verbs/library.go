// Package verbs calls libibverbs, which it loads at run time. It needs neither
// cgo nor headers, and covers what RDMA writes over reliable connections need.
package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/weftccl/weft/internal/host/dl"
)

// SOName is the library that every rdma-core release installs.
const SOName = "libibverbs.so.1"

// The functions that every release has, and those that old ones lack.
const (
	required = `__errno_location ibv_wc_status_str ibv_event_type_str ibv_fork_init
		ibv_get_device_list ibv_free_device_list ibv_get_device_name ibv_open_device ibv_close_device
		ibv_query_port ibv_query_gid ibv_get_async_event ibv_ack_async_event
		ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_dereg_mr ibv_create_qp ibv_modify_qp ibv_destroy_qp
		ibv_create_comp_channel ibv_destroy_comp_channel ibv_create_cq ibv_destroy_cq ibv_get_cq_event ibv_ack_cq_events`
	optional = "ibv_reg_mr_iova2 ibv_reg_dmabuf_mr ibv_query_port_speed ibv_is_fork_initialized ibv_query_ece ibv_set_ece"
)

// Library is a loaded libibverbs. Set-up calls find their function by name; the
// data path keeps the addresses that it needs.
type Library struct{ funcs map[string]uintptr }

// Load opens the library of that name or path.
func Load(name string) (*Library, error) {
	handle, err := dl.Open(name)
	if err != nil {
		return nil, err
	}
	l := &Library{map[string]uintptr{}}
	for symbol := range strings.FieldsSeq(required + " " + optional) {
		l.funcs[symbol] = handle.Symbol(symbol)
		if l.funcs[symbol] == 0 && !slices.Contains(strings.Fields(optional), symbol) {
			return nil, fmt.Errorf("%s has no function %s", name, symbol)
		}
	}
	return l, nil
}

var forkInit sync.Mutex // ibv_fork_init takes no lock

// ProtectFromFork is for Linux before 5.12. There a page that the parent writes
// after a fork is copied, and the adapter stays on the child's copy. The library
// prevents that by hiding from the child every page that a registration touches.
func (l *Library) ProtectFromFork() (hidesPages bool, err error) {
	forkInit.Lock()
	defer forkInit.Unlock()
	if l.funcs["ibv_is_fork_initialized"] != 0 && int32(l.call("ibv_is_fork_initialized")) == forkUnneeded {
		return false, nil
	}
	err = l.do("ibv_fork_init")
	if errors.Is(err, syscall.EINVAL) {
		err = fmt.Errorf("%w: other code in this process has registered memory with no fork protection; set RDMAV_FORK_SAFE=1", err)
	}
	return true, err
}

//go:uintptrescapes
func (l *Library) call(name string, args ...uintptr) uintptr { return dl.Call(l.funcs[name], args...) }

// do calls a function that returns 0 or an errno.
//
//go:uintptrescapes
func (l *Library) do(name string, args ...uintptr) error { return check(name, l.call(name, args...)) }

// create calls a function that returns a pointer, or NULL and sets errno.
//
//go:uintptrescapes
func (l *Library) create(name string, args ...uintptr) (uintptr, error) {
	runtime.LockOSThread() // errno belongs to the thread
	defer runtime.UnlockOSThread()
	errno := dl.At[int32](l.call("__errno_location"), 0)
	*errno = 0
	if p := l.call(name, args...); p != 0 {
		return p, nil
	}
	if *errno == 0 {
		return 0, errors.New(name + " failed")
	}
	return 0, fmt.Errorf("%s: %w", name, syscall.Errno(*errno))
}

// check turns an int result, 0 or an errno of either sign, into an error.
func check(name string, result uintptr) error {
	code := int32(result)
	if code == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", name, syscall.Errno(max(code, -code)))
}
