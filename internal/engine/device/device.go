// Package device is a communicator's hold on one GPU: the memory that weft owns there, and
// the words by which a stream and weft's threads wait for each other.
//
// A thread that calls CUDA while a stream waits for it can deadlock. So a call's copies and
// kernels are all enqueued by its caller, with waits on a [Semaphore] between them, and the
// thread that runs the call touches only host memory.
package device

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/cuda"
)

// Device is an open GPU. Its methods that call CUDA need GPU.Enter, and one caller at a time.
type Device struct {
	cuda.GPU
	Info       cuda.Device
	NoCopier   error // why a Copier would not work
	semaphores semaphores
	undo       []func() error
	detach     func()
	ownStream  cuda.Stream // for proofs

	failure atomic.Pointer[error]
}

// Open takes up a GPU, for a first call on a stream. It calls Enter itself.
func Open(driver cuda.Driver, ordinal int, stream cuda.Stream) (*Device, error) {
	gpu, err := driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	d := &Device{GPU: gpu, Info: gpu.Device()}
	capturing := false
	if err = gpu.Enter(); err == nil {
		if capturing, err = gpu.Capturing(stream); err == nil {
			err = d.semaphores.open(d)
		}
		if err == nil {
			d.NoCopier = d.proveCopier(driver)
		}
		gpu.Leave()
	}
	if err != nil {
		d.detach = func() {}
		return nil, errors.Join(err, d.free())
	}
	if !capturing {
		_ = sweep() // the errors are other communicators'
	}
	return d, nil
}

// Fail records why a call failed, unless an earlier one has, and returns the first reason.
func (d *Device) Fail(err error) error {
	d.failure.CompareAndSwap(nil, &err)
	return d.Err()
}

// Err returns the error of the first call that failed.
func (d *Device) Err() error {
	if err := d.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// OnFree has undo called, between Enter and Leave, before what the device took earlier is freed.
func (d *Device) OnFree(undo func() error) { d.undo = append(d.undo, undo) }

// Own allocates device memory that lasts as long as d.
func (d *Device) Own(bytes int) (uintptr, error) {
	address, err := d.Alloc(bytes)
	if err == nil {
		d.OnFree(func() error { return d.Free(address) })
	}
	return address, err
}

// Share pins memory for as long as d lasts, and returns its address on the device.
func (d *Device) Share(memory []byte) (uintptr, error) {
	address, err := d.Pin(memory)
	if err == nil {
		d.OnFree(func() error { return d.Unpin(memory) })
	}
	return address, err
}

func (d *Device) free() error {
	err := d.Enter()
	if err == nil {
		for i := len(d.undo) - 1; i >= 0; i-- {
			err = errors.Join(err, d.undo[i]())
		}
		d.Leave()
	}
	d.detach()
	return errors.Join(err, d.Close())
}

var retired struct {
	sync.Mutex
	devices []*Device
}

// Retire frees d as soon as that is safe. No call may be open. Then it calls
// detach, to unmap what was shared with it.
func (d *Device) Retire(detach func()) error {
	d.detach = detach
	d.semaphores.awaitIdle()
	retired.Lock()
	retired.devices = append(retired.devices, d)
	retired.Unlock()
	return sweep()
}

// sweep frees the retired devices that no stream or graph refers to. Freeing waits for all
// of a GPU's streams, so it is put off while one may be waiting for another communicator.
func sweep() (err error) {
	retired.Lock()
	defer retired.Unlock()
	kept := retired.devices[:0]
	for _, d := range retired.devices {
		if awaited.Load() > 0 || !d.semaphores.idle() {
			kept = append(kept, d)
		} else if failure := d.free(); failure != nil && d.Err() == nil {
			err = fmt.Errorf("freeing a communicator's GPU memory: %w", failure)
		}
	}
	clear(retired.devices[len(kept):])
	retired.devices = kept
	return err
}
