// Package verbs calls libibverbs, which it loads at run time. It needs neither
// cgo nor headers, and covers what RDMA writes over reliable connections need.
package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/weftccl/weft/internal/host/dl"
)

// SOName is the library that every rdma-core release installs.
const SOName = "libibverbs.so.1"

// Library is a loaded libibverbs.
type Library struct {
	errnoLocation                                uintptr
	getDeviceList, freeDeviceList, getDeviceName uintptr
	openDevice, closeDevice                      uintptr
	queryPort, queryGID                          uintptr
	allocPD, deallocPD, regMR, deregMR           uintptr
	createChannel, destroyChannel                uintptr
	createCQ, destroyCQ, getCQEvent, ackCQEvents uintptr
	createQP, modifyQP, destroyQP                uintptr
	getAsyncEvent, ackAsyncEvent                 uintptr

	regMRIOVA2, queryPortSpeed uintptr // 0 in old libraries
}

// Load opens the library of that name or path.
func Load(name string) (*Library, error) {
	handle, err := dl.Open(name)
	if err != nil {
		return nil, err
	}
	l := new(Library)
	err = handle.Bind(map[string]any{
		"__errno_location":         &l.errnoLocation,
		"ibv_get_device_list":      &l.getDeviceList,
		"ibv_free_device_list":     &l.freeDeviceList,
		"ibv_get_device_name":      &l.getDeviceName,
		"ibv_open_device":          &l.openDevice,
		"ibv_close_device":         &l.closeDevice,
		"ibv_query_port":           &l.queryPort,
		"ibv_query_gid":            &l.queryGID,
		"ibv_alloc_pd":             &l.allocPD,
		"ibv_dealloc_pd":           &l.deallocPD,
		"ibv_reg_mr":               &l.regMR,
		"ibv_dereg_mr":             &l.deregMR,
		"ibv_create_comp_channel":  &l.createChannel,
		"ibv_destroy_comp_channel": &l.destroyChannel,
		"ibv_create_cq":            &l.createCQ,
		"ibv_destroy_cq":           &l.destroyCQ,
		"ibv_get_cq_event":         &l.getCQEvent,
		"ibv_ack_cq_events":        &l.ackCQEvents,
		"ibv_create_qp":            &l.createQP,
		"ibv_modify_qp":            &l.modifyQP,
		"ibv_destroy_qp":           &l.destroyQP,
		"ibv_get_async_event":      &l.getAsyncEvent,
		"ibv_ack_async_event":      &l.ackAsyncEvent,
	})
	if err != nil {
		return nil, err
	}
	l.regMRIOVA2 = handle.Symbol("ibv_reg_mr_iova2")
	l.queryPortSpeed = handle.Symbol("ibv_query_port_speed")
	return l, nil
}

// create calls a function that returns a pointer, or NULL and sets errno.
//
//go:uintptrescapes
func (l *Library) create(name string, fn uintptr, args ...uintptr) (uintptr, error) {
	runtime.LockOSThread() // errno belongs to the thread
	defer runtime.UnlockOSThread()
	errno := dl.At[int32](dl.Call(l.errnoLocation), 0)
	*errno = 0
	if p := dl.Call(fn, args...); p != 0 {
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
